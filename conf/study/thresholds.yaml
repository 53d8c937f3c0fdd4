# @package _global_
# The three IoU thresholds that label the regions. The paper's are the first of each.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      finetune.iou: 0.5,0.3
      svm.negative_iou: 0.3,0.1,0.5
      bbox.min_iou: 0.6,0.4
