root: ???
reader:
  _target_: rcnn.data.yolo.YoloReader
  root: ${data.root}
