defaults:
  - fast
  - _self_

kind: opencv
size: 500
