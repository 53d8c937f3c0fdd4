_target_: rcnn.proposals.stored.ProposalsFile
path: ???
limit: 2000
