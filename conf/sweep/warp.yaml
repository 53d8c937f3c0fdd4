# Warp × padding.
# wandb sweep conf/sweep/warp.yaml. To use other data or another recipe, add overrides to `command`.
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
  warp:
    values: [anisotropic, isotropic, isotropic_context]
  padding:
    values: [0, 8, 16, 32]
