root: ???
reader:
  _target_: rcnn.data.labelme.LabelMeReader
  root: ${data.root}
