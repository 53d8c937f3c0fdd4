_target_: rcnn.reports.tracking.Wandb
project: rcnn
entity: null
group: null
offline: false
pictures: 0
