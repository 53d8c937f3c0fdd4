# Small crops, and the map of layer3: quick enough for a CPU.
defaults:
  - timm
  - _self_

name: resnet18.tv_in1k
crop_size: 64
stages: [3]
