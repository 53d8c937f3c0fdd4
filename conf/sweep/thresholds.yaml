# The three IoU thresholds.
# As it is, this runs on the demo's data. For your own: rcnn sweep thresholds data.root=FOLDER --out sweep.yaml
project: rcnn
program: rcnn
method: grid
metric:
  name: val/map
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - -P  # or a folder named rcnn, such as a clone, could hide the package
  - -m
  - ${program}
  - train
  - logger=wandb
  - ${args_no_hyphens}
parameters:
  finetune.iou:
    values: [0.4, 0.5, 0.6]
  svm.negative_iou:
    values: [0.1, 0.2, 0.3, 0.4, 0.5]
  bbox.min_iou:
    values: [0.5, 0.6, 0.7]
