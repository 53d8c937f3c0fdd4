# What training and pre-training have in common.
defaults:
  - trainer: auto
  - logger: csv
  - _self_

seed: 0
precision: auto  # bfloat16 on GPUs, float32 on CPUs. `mixed` adds CPUs that have bfloat16; `float32` is neither
run_dir: null  # null is runs/NAME-HASH, from the settings, so that the same command resumes
cache_dir: ${default_cache_dir:}  # RCNN_CACHE_DIR, or the user's cache folder
workers: null  # threads per rank for proposals, and data workers on a GPU; null is its share of the cores

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${cache_dir}/multirun
    subdir: .
