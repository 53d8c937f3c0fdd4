# @package _global_
data:  # this year's test labels are not public
  root: ${cache_dir}/data
  train_split: train
  test_split: val
  reader:
    _target_: rcnn.data.download.fetch_voc
    root: ${data.root}
    year: "2010"

evaluation:
  metric: voc12
