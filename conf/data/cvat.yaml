root: ???
reader:
  _target_: rcnn.data.cvat.CvatReader
  root: ${data.root}
