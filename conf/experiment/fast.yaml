# @package _global_
# A frozen DINOv2-S at a small size: for quick training and detection on a CPU.
defaults:
  - override /backbone: dinov2_small
  - override /regions: shared

image_size: 322
min_object_size: 36
padding: 40
precision: mixed
classifier: softmax

backbone:
  grid: 5
  neck_width: 128

proposals:
  size: 288
  min_size: 5
  margin: 1.5
  duplicate_iou: 0.75
  limit: 1000

finetune:
  steps: 2500
  warmup: 50
  soft_labels: 0.2
  positives: 64
  negatives: 192
  weight_decay: 0.3

svm:  # for classifier=svm
  c: 0.005
  negative_iou: 0.2

bbox:
  min_iou: 0.5
  ridge_lambda: 1000
  max_pairs: 4000
  shared_lambda: 1000

postprocess:
  nms_iou: 0.5
  soft_nms: 0.25
  vote_iou: 0.55
  support: 0.15
  second_pass: 100
  candidates: 2000
