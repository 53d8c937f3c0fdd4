# torchvision's VGG16 weights, with their published fc6 and fc7.
defaults:
  - timm
  - _self_

name: vgg16.tv_in1k
dropout: 0.5
