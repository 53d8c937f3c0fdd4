# Layer by fine-tuning, on a backbone that has a published fc6 and fc7.
# As it is, this runs on the demo's data. For your own: rcnn sweep layers data.root=FOLDER --out sweep.yaml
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
  backbone:
    values: [alexnet]
  svm.layer:
    values: [pool5, fc6, fc7]
  finetune.steps:
    values: [0, 600]
