# Every setting, with its default. docs/settings.md says what each means.
defaults:
  - machinery
  - optimisation@finetune
  - optimisation@proposer_training
  - optimisation@refiner_training
  - optimisation@mask_training
  - _self_
  - backbone: resnet18
  - proposals: fast
  - data: demo
  - regions: crop
  - experiment: null
  - study: null

warp: anisotropic
padding: 16
mean: dataset
min_object_size: null
tiles: "off"
standardise: false
classifier: svm
refine: none
masks: none
learn_difficult: false
init: null
init_share: auto

data:
  train_split: null
  val_split: null
  test_split: null
  val_fraction: 0.1
  test_fraction: 0.2
  train_images: null
  test_images: null
  split_seed: 0
  group: null
  folds: null
  classes: null
  check_sizes: true

views:
  count: 0
  side: 280
  zoom: 1.4
  stretch: 1.15
  colour: 0.25
  mirror: true
  turns: auto

proposer_training:
  steps: auto
  auto_steps: 1800
  images_per_batch: 4
  optimizer: muon
  lr: 0.003
  weight_decay: 0.1
  max_gradient_norm: 2
  warmup: 30

refiner:
  width: 48
  dropout: 0.1
  boxes_per_image: 6
  passes: 1
  least: 16
  min_confidence: 0.15
  quality_power: 3
  soft_nms: 0.4

refiner_training:
  steps: auto
  auto_steps: 1800
  images_per_batch: 4
  optimizer: muon
  lr: 0.002
  weight_decay: 0.1
  max_gradient_norm: 2
  warmup: 30

mask_head:
  width: 48
  dropout: 0.1
  boxes_per_image: 4

mask_training:
  steps: auto
  auto_steps: 1800
  images_per_batch: 4
  optimizer: muon
  lr: 0.002
  weight_decay: 0.1
  max_gradient_norm: 2
  warmup: 30

segments:
  features: full+fg
  count: 150
  duplicate_iou: 0.8
  c: 0.3
  epsilon: 0.25
  feature_norm: 2

finetune:
  steps: 600
  iou: 0.5
  soft_labels: null
  positives: 32
  negatives: 96
  hard_fraction: 0.5
  images_per_batch: null
  mirror: true
  train_trunk: true
  freeze_batchnorm: true
  last_lr_scale: 1
  caffe_biases: false
  channel_dropout: 0
  init_std: 0.1
  lr: 0.0005
  trunk_lr_scale: 0.3
  val_every: 200
  checkpoint_every: 100
  loss:
    _target_: torch.nn.CrossEntropyLoss

svm:
  layer: auto
  negative_iou: 0.3
  c: 0.001
  positive_weight: 2
  bias_feature: 10
  feature_norm: 20
  hard_above: -1.0001
  evict_below: -1.2
  additions: 2000
  tolerance: 0.005
  max_passes: 8
  solver: warm

bbox:
  enabled: true
  min_iou: 0.6
  ridge_lambda: 100
  feature_norm: 20
  max_pairs: 5000
  shared_lambda: null
  one_scale: false

postprocess:
  nms_iou: 0.3
  refine_first: true
  vote_iou: null
  support: 0
  soft_nms: null
  second_pass: 0
  per_class: null
  candidates: 4000
  max_detections: 500

thresholds:
  aim: f1
  level: 0.9

evaluation:
  metric: voc07

report:
  pictures: 8
  similar:
    - [bird, cat, cow, dog, horse, person, sheep]
    - [aeroplane, bicycle, boat, bus, car, motorbike, train]
    - [chair, diningtable, sofa]
