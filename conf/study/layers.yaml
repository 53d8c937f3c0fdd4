# @package _global_
# pool5, fc6 and fc7, with and without fine-tuning. Needs a published head, such as alexnet's or vgg16's.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      finetune.steps: 0,600
      svm.layer: pool5,fc6,fc7
