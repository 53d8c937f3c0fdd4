# Layer × fine-tuning, on a backbone that has a published fc6 and fc7.
# wandb sweep conf/sweep/layers.yaml. To use other data or another recipe, add overrides to `command`.
program: train.py
method: grid
metric:
  name: val/map
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - logger=wandb
  - ${args_no_hyphens}
parameters:
  backbone:
    values: [alexnet]
  svm.layer:
    values: [pool5, fc6, fc7]
  finetune.steps:
    values: [0, 600]
