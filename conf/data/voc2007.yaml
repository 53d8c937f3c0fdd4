root: ${cache_dir}/data
train_split: trainval
test_split: test
reader:
  _target_: rcnn.data.download.fetch_voc
  root: ${data.root}
  year: "2007"
