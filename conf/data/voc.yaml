# @package _global_
data:
  root: ???
  reader:
    _target_: rcnn.data.voc.VocReader
    root: ${data.root}

evaluation:
  metric: ${official_metric:${data.root}}  # voc12 for the challenge's data from 2010 on, and else voc07
