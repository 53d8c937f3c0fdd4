backbone:
  name: resnet18.tv_in1k
  weights: published
  crop_size: 32
  stages:
  - 0
  grid: 3
  neck_width: null
  head_width: 24
  dropout: 0.0
seed: 0
precision: auto
trainer:
  accelerator: auto
  distributed: false
  devices: null
  num_nodes: null
logger:
  name: csv
  project: null
  entity: null
  group: null
  offline: false
  pictures: 0
run_dir: crop
cache_dir: cache
workers: null
data:
  train_split: null
  val_split: null
  test_split: null
  val_fraction: 0.15
  test_fraction: 0.2
  train_images: null
  test_images: null
  split_seed: 0
  classes: null
  check_sizes: true
  root: null
  reader:
    _target_: rcnn.data.demo.demo_data
    root: cache/data
    train: 21
    test: 9
proposals:
  kind: selective
  mode: fast
  sigma: 0.8
  size: 128
  fixed_width: false
  min_size: 8
  margin: 1.0
  duplicate_iou: 0.85
  limit: 60
  path: null
regions: crop
warp: anisotropic
padding: 16.0
mean: dataset
image_size: 1024
min_object_size: null
finetune:
  iou: 0.5
  soft_labels: null
  positives: 32
  negatives: 96
  hard_fraction: 0.5
  images_per_batch: null
  mirror: true
  steps: 100
  init_std: 0.1
  optimizer: adamw
  lr: 0.005
  trunk_lr_scale: 0.3
  momentum: 0.9
  weight_decay: 0.05
  schedule: cosine
  warmup: 10
  decay_every: 20000
  decay: 0.1
  train_trunk: true
  freeze_batchnorm: true
  val_every: 40
  val_batches: 4
  checkpoint_every: 20
classifier: svm
svm:
  layer: auto
  negative_iou: 0.3
  c: 0.03
  positive_weight: 2.0
  bias_feature: 10.0
  feature_norm: 20.0
  hard_above: -1.0001
  evict_below: -1.2
  additions: 2000
  tolerance: 0.005
  max_passes: 8
bbox:
  enabled: true
  min_iou: 0.6
  ridge_lambda: 100.0
  feature_norm: 20.0
  max_pairs: 5000
  shared_lambda: null
postprocess:
  nms_iou: 0.3
  refine_first: true
  vote_iou: null
  support: 0.0
  soft_nms: null
  second_pass: 0
  candidates: 4000
  max_detections: 500
evaluation:
  metric: voc07
report:
  pictures: 0
  similar:
  - - bird
    - cat
    - cow
    - dog
    - horse
    - person
    - sheep
  - - aeroplane
    - bicycle
    - boat
    - bus
    - car
    - motorbike
    - train
  - - chair
    - diningtable
    - sofa
