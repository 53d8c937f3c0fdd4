backbone:
  name: resnet18.tv_in1k
  crop_size: 64
  grid: 3
  stages:
  - 0
  head_width: 16
  dropout: 0.0
  neck_width: null
  extra_stages: []
  weights: published
seed: 0
precision: auto
regions: shared
warp: anisotropic
padding: 16.0
mean: backbone
image_size: 128
min_object_size: null
tiles: auto
standardise: true
classifier: softmax
refine: edges
learn_difficult: false
views:
  count: 60
  side: 96
  zoom: 1.4
  stretch: 1.15
  colour: 0.25
  mirror: true
  turns: auto
proposer_training:
  steps: 120
  auto_steps: 1800.0
  optimizer: muon
  lr: 0.008
  momentum: 0.9
  weight_decay: 0.1
  max_gradient_norm: 2.0
  schedule: cosine
  warmup: 30
  decay_every: 20000
  decay: 0.1
  val_every: 500
  val_batches: 4
  checkpoint_every: 500
  images_per_batch: 4
refiner:
  width: 8
  dropout: 0.1
  boxes_per_image: 6
  passes: 1
  least: 16
  min_confidence: 0.15
  quality_power: 3.0
  soft_nms: 0.4
refiner_training:
  steps: 60
  auto_steps: 1800.0
  optimizer: muon
  lr: 0.002
  momentum: 0.9
  weight_decay: 0.1
  max_gradient_norm: 2.0
  schedule: cosine
  warmup: 30
  decay_every: 20000
  decay: 0.1
  val_every: 500
  val_batches: 4
  checkpoint_every: 500
  images_per_batch: 4
finetune:
  iou: 0.5
  soft_labels: null
  positives: 32
  negatives: 96
  hard_fraction: 0.5
  images_per_batch: 16
  mirror: true
  steps: 40
  auto_steps: 1000.0
  optimizer: adamw
  lr: 0.001
  momentum: 0.9
  weight_decay: 0.05
  max_gradient_norm: null
  schedule: cosine
  warmup: 10
  decay_every: 20000
  decay: 0.1
  val_every: 500
  val_batches: 4
  checkpoint_every: 500
  train_trunk: false
  trunk_lr_scale: 0.1
  last_lr_scale: 1.0
  caffe_biases: false
  freeze_batchnorm: true
  channel_dropout: 0.0
  init_std: 0.1
  loss:
    _target_: torch.nn.CrossEntropyLoss
svm:
  layer: auto
  negative_iou: 0.3
  c: 0.001
  positive_weight: 2.0
  bias_feature: 10.0
  feature_norm: 20.0
  hard_above: -1.0001
  evict_below: -1.2
  additions: 2000
  tolerance: 0.005
  max_passes: 8
  solver: warm
bbox:
  enabled: false
  min_iou: 0.6
  ridge_lambda: 100.0
  feature_norm: 20.0
  max_pairs: 5000
  shared_lambda: null
  one_scale: false
postprocess:
  nms_iou: 0.3
  refine_first: true
  vote_iou: null
  support: 0.0
  soft_nms: null
  per_class: null
  candidates: 4000
  max_detections: 500
  second_pass: 0
evaluation:
  metric: voc07
run_dir: f3
cache_dir: c3
workers: null
trainer:
  accelerator: auto
  distributed: false
  devices: null
  num_nodes: null
logger:
  _target_: pytorch_lightning.loggers.CSVLogger
  name: logs
callbacks: {}
data:
  train_split: null
  val_split: null
  test_split: null
  val_fraction: 0.15
  test_fraction: 0.2
  train_images: null
  test_images: null
  split_seed: 0
  group: null
  classes: null
  check_sizes: true
  root: null
  reader:
    _target_: rcnn.data.demo.demo_data
    root: c3/data
    train: 21
    test: 9
proposals:
  _target_: rcnn.proposals.learned.LearnedProposals
  limit: 200
  duplicate_iou: 0.85
  width: 16
  dropout: 0.2
  score_share: 0.65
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
