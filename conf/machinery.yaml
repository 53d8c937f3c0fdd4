# What training and pre-training have in common.
defaults:
  - trainer: auto
  - logger: csv
  - _self_

seed: 0
precision: auto
run_dir: null
cache_dir: ${default_cache_dir:}
workers: null
callbacks: {}

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${cache_dir}/multirun
    subdir: .
