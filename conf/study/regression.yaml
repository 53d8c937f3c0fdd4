# @package _global_
# With and without box regression.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      bbox.enabled: true,false
