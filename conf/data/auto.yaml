# @package _global_
# The format is recognised from the files. `data.root=FOLDER` alone chooses this.
data:
  root: ???
  reader:
    _target_: rcnn.data.formats.open_data
    root: ${data.root}

evaluation:
  metric: ${official_metric:${data.root}}  # voc12 for the challenge's data from 2010 on, and else voc07
