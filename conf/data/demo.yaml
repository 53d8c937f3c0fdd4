# @package _global_
# Generated shapes, with a budget to match.
data:
  root: null
  val_fraction: 0.15
  reader:
    _target_: rcnn.data.demo.demo_data
    root: ${cache_dir}/data
    train: 80
    test: 30

proposals:
  size: 256
  duplicate_iou: 0.85
  limit: 200

finetune:
  steps: 80
  val_every: 40
  checkpoint_every: 20
