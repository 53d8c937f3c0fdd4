_target_: rcnn.proposals.learned.LearnedProposals
limit: null
duplicate_iou: 0.7
width: 96
dropout: 0.2
score_share: 0.65
