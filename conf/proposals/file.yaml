defaults:
  - fast
  - _self_

kind: file
path: ???  # .json or .npz: each image's stem, with its ranked xyxy boxes
