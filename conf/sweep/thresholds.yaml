# The three IoU thresholds.
# wandb sweep conf/sweep/thresholds.yaml. To use other data or another recipe, add overrides to `command`.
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
  finetune.iou:
    values: [0.4, 0.5, 0.6]
  svm.negative_iou:
    values: [0.1, 0.2, 0.3, 0.4, 0.5]
  bbox.min_iou:
    values: [0.5, 0.6, 0.7]
