# @package _global_
# A run of a few seconds. As a recipe and not as overrides, a test may change settings that leave some of these unread.
backbone:
  crop_size: 32
  stages: [2]
  head_width: 64

proposals:
  size: 128
  limit: 60

finetune:
  steps: 12
  warmup: 2
  val_batches: 1
  checkpoint_every: 3

svm:
  c: 0.03

report:
  pictures: 1

trainer:
  accelerator: cpu
