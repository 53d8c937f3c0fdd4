# @package _global_
# A frozen DINOv2-S with a learned proposer and an edge refiner: for quick training and detection on a CPU.
defaults:
  - override /backbone: dinov2_small
  - override /regions: shared
  - override /proposals: learned

image_size: 322
min_object_size: 18
tiles: auto
standardise: true
padding: 40
precision: int8
classifier: softmax
refine: edges

backbone:
  grid: 5
  neck_width: 128

views:
  count: auto

finetune:
  steps: auto
  auto_steps: 900
  warmup: 30
  soft_labels: 0.2
  positives: 64
  negatives: 128
  mirror: false  # the views are mirrored already
  channel_dropout: 0.5
  weight_decay: 0.3

svm:  # for classifier=svm
  c: 0.005
  negative_iou: 0.2

bbox:
  enabled: false
  min_iou: 0.5  # these are for bbox.enabled=true
  ridge_lambda: 1000
  max_pairs: 4000
  shared_lambda: 1000

postprocess:
  nms_iou: 0.6
  candidates: 1000
  max_detections: 1000
