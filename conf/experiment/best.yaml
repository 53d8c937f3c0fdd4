# @package _global_
# `fast`, with a frozen DINOv2-B and more proposals.
defaults:
  - fast
  - _self_
  - override /backbone: dinov2_base

image_size: 364

proposals:
  size: 320
  limit: 1500

finetune:
  steps: 3000
  positives: 96
  negatives: 288

postprocess:
  second_pass: 300
