# @package _global_
# The paper's table of semantic segmentation: three kinds of features at two layers, with no fine-tuning.
# It is sized for a CPU. The paper's size is segments.count=150 backbone.crop_size=224.
defaults:
  - override /backbone: vgg16

masks: regions
precision: mixed

backbone:
  crop_size: 96

segments:
  count: 32

finetune:
  steps: 0

report:
  pictures: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      segments.features: full,fg,full+fg
      svm.layer: fc6,fc7
