# @package _global_
# The paper: each window is cut from the image and goes through the whole network.
regions: crop
image_size: 1024  # a longer side above this is scaled down first
