# @package _global_
# One pass of the trunk for each image; the windows are sampled from its map.
regions: shared
image_size: 512  # the longer side is scaled to this
mean: backbone

finetune:
  train_trunk: false
  images_per_batch: 16
  lr: 0.001
  trunk_lr_scale: 0.1
  steps: 2000
  val_every: 500
  checkpoint_every: 500
