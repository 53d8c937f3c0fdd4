# The format is recognised from the files. `data.root=FOLDER` alone chooses this.
root: ???
reader:
  _target_: rcnn.data.formats.open_data
  root: ${data.root}
