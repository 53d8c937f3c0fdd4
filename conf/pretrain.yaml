# rcnn pretrain root=FOLDER: supervised pre-training on FOLDER/train/CLASS/* (and FOLDER/val/CLASS/*).
defaults:
  - pretrain_schema
  - machinery
  - backbone: resnet18
  - _self_

root: ???
batch_size: 256

backbone:
  weights: random

pretrain:  # as under `finetune` in config.yaml
  steps: 5000
  train_trunk: true
  freeze_batchnorm: false
  init_std: 0.01
  optimizer: sgd
  lr: 0.01
  trunk_lr_scale: 1
  momentum: 0.9
  weight_decay: 0.0005
  schedule: cosine
  warmup: 10
  decay_every: 100000
  decay: 0.1
  val_every: 1000
  val_batches: 8
  checkpoint_every: 500
