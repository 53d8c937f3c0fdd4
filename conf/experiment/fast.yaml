# @package _global_
# A frozen DINOv2-S at a small size: for quick training and detection on a CPU.
defaults:
  - override /backbone: dinov2_small
  - override /regions: shared

image_size: 322
min_object_size: 36
padding: 40
precision: mixed

proposals:
  size: 288
  min_size: 5
  duplicate_iou: 0.75
  limit: 800

finetune:
  steps: 2500
  warmup: 50

svm:
  c: 0.005
  negative_iou: 0.2

bbox:
  min_iou: 0.5
  ridge_lambda: 300
  max_pairs: 4000
  shared_lambda: 1000

postprocess:
  nms_iou: 0.5
  soft_nms: 0.25
  vote_iou: 0.45
  support: 0.15
  second_pass: 100
  candidates: 2000
