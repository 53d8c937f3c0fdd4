defaults:
  - fast
  - _self_

_target_: rcnn.proposals.opencv.OpenCVSearch
size: 500
