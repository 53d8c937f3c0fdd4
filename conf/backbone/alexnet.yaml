# torchvision's AlexNet, with its published fc6 and fc7.
defaults:
  - timm
  - _self_

name: alexnet
crop_size: 227
dropout: 0.5
