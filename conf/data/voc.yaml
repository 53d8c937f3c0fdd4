root: ???
reader:
  _target_: rcnn.data.voc.VocReader
  root: ${data.root}
