root: ???
reader:
  _target_: rcnn.data.coco.CocoReader
  root: ${data.root}
