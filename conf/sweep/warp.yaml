# Warp by padding.
# As it is, this runs on the demo's data. For your own: rcnn sweep warp data.root=FOLDER --out sweep.yaml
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
  warp:
    values: [anisotropic, isotropic, isotropic_context]
  padding:
    values: [0, 8, 16, 32]
