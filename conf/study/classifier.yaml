# @package _global_
# SVMs against the network's own softmax.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      classifier: svm,softmax
