# @package _global_
# The least that learns the blocks of tests/blocks.py well. The margin makes the proposals loose, for regression to mend.
defaults:
  - quick
  - _self_

backbone:
  stages: [1]

proposals:
  margin: 3
  duplicate_iou: 0.8

finetune:
  steps: 40
  lr: 0.002

bbox:
  min_iou: 0.5
  ridge_lambda: 10
