# The scale, the classifier's learning rate and the suppression of `experiment=fast`.
# As it is, this runs on the demo's data. For your own: rcnn sweep fast data.root=FOLDER --out sweep.yaml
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
  - experiment=fast
  - ${args_no_hyphens}
parameters:
  image_size:
    values: [322, 406]
  finetune.lr:
    values: [0.0005, 0.001, 0.002]
  postprocess.nms_iou:
    values: [0.5, 0.6]
