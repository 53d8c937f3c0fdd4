name: wandb
project: rcnn
entity: null
group: null
offline: false  # with no API key, runs are offline anyway
pictures: 0  # how many test images to upload, with their boxes
