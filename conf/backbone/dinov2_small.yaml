# Self-supervised on LVD-142M.
defaults:
  - timm
  - _self_

name: vit_small_patch14_dinov2.lvd142m
stages: [11]
extra_stages: [5, 8]
