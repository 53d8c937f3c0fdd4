# Any timm model that has a feature map: backbone=timm backbone.name=NAME
name: ???
weights: published
crop_size: 224
stages: [-1]
extra_stages: []
grid: 4
neck_width: null
head_width: 512
dropout: 0
