# Any timm model that has a feature map: backbone=timm backbone.name=NAME
name: ???
weights: published  # or random, or a file
crop_size: 224
stages: [-1]  # the model's maps that are stacked into pool5
grid: 4  # pool5's side
neck_width: null  # pool5 is a learned projection of the map to this many channels
head_width: 512  # of the new fc6 and fc7
dropout: 0
