kind: selective
mode: fast
sigma: 0.8
size: 420  # the working length of the longer side
fixed_width: false  # true makes `size` the width, as in the paper
min_size: 8  # a box's shortest side, at the working size
margin: null  # pixels added to each side of a box, at the working size
duplicate_iou: 1.0  # a box that overlaps a better-ranked one this much is dropped
limit: 2000  # null keeps all
path: null
