# rcnn pretrain root=FOLDER: supervised pre-training on FOLDER/train/CLASS/* (and FOLDER/val/CLASS/*).
defaults:
  - machinery
  - optimisation@pretrain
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
  last_lr_scale: 1
  caffe_biases: false
  channel_dropout: 0
  init_std: 0.01
  optimizer: sgd
  lr: 0.01
  trunk_lr_scale: 1
  weight_decay: 0.0005
  decay_every: 100000
  val_every: 1000
  val_batches: 8
