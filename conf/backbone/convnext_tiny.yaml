# Trained on ImageNet-1k alone.
defaults:
  - timm
  - _self_

name: convnext_tiny.fb_in1k
stages: [2, 3]
