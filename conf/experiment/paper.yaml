# @package _global_
# Girshick et al. (2014), with the constants of the released code.
defaults:
  - override /backbone: alexnet
  - override /data: voc2007

warp: anisotropic
padding: 16
mean: dataset
precision: float32
learn_difficult: true

data:
  val_fraction: 0.02  # display thresholds need some images that the SVMs have not seen

proposals:
  size: 500
  fixed_width: true
  min_size: 20
  duplicate_iou: 1.0
  limit: 2000

finetune:
  steps: 70000
  iou: 0.5
  positives: 32
  negatives: 96
  hard_fraction: 0
  mirror: true
  init_std: 0.01
  optimizer: sgd
  lr: 0.001
  trunk_lr_scale: 1
  last_lr_scale: 10
  caffe_biases: true
  momentum: 0.9
  weight_decay: 0.0005
  schedule: step
  warmup: 0
  decay_every: 20000
  decay: 0.1
  val_every: 2000
  checkpoint_every: 2000

svm:
  layer: fc7
  negative_iou: 0.3
  c: 0.001
  positive_weight: 2
  bias_feature: 10
  feature_norm: 20
  hard_above: -1.0001
  evict_below: -1.2
  additions: 2000

bbox:
  min_iou: 0.6
  ridge_lambda: 1000
  feature_norm: 20
  max_pairs: null
  one_scale: true

postprocess:
  nms_iou: 0.3
  refine_first: true
  per_class: 100
  candidates: null
  max_detections: 2000
