# @package _global_
# The three warps, with and without context.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      warp: anisotropic,isotropic,isotropic_context
      padding: 0,16
