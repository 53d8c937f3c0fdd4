# Self-supervised on LVD-142M.
defaults:
  - timm
  - _self_

name: vit_base_patch14_dinov2.lvd142m
stages: [10]  # the last block adds time, and no accuracy
extra_stages: [4, 7]
