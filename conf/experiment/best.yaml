# @package _global_
# `fast`, with a frozen DINOv2-B a larger scale, wider networks and longer training.
defaults:
  - fast
  - _self_
  - override /backbone: dinov2_base

image_size: 406
min_object_size: 21

views:
  side: 308

proposals:
  width: 128

proposer_training:
  auto_steps: 2600

refiner:
  width: 64
  passes: 2

refiner_training:
  auto_steps: 2600

finetune:
  auto_steps: 1200
