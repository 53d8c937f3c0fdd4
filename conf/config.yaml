# Every setting, with its default. Types are in src/rcnn/cli/schema.py; docs/settings.md says more.
defaults:
  - run_schema
  - machinery
  - _self_
  - backbone: resnet18
  - proposals: fast
  - data: demo
  - regions: crop
  - experiment: null
  - study: null

warp: anisotropic  # or isotropic, isotropic_context
padding: 16  # pixels of context in a 227 px crop
mean: dataset  # or region (each crop's own), backbone (its pre-training set's)
min_object_size: null  # raise image_size, up to twice, until each class's median object is about this many pixels
classifier: svm  # or softmax: the fine-tuned network's own

finetune:
  steps: 600  # 0 skips fine-tuning
  iou: 0.5  # a proposal at or above this is a positive
  soft_labels: null  # a class's share of the target rises from 0 to 1 between IoU `iou` ∓ this
  positives: 32
  negatives: 96
  hard_fraction: 0.5  # of the negatives, drawn from those at IoU 0.1 or more
  images_per_batch: null  # null draws each batch from the whole training set
  mirror: true
  train_trunk: true
  freeze_batchnorm: true
  init_std: 0.1  # of the new classification layer; a new head learns slowly under a smaller one
  optimizer: adamw  # or sgd
  lr: 0.0005
  trunk_lr_scale: 0.3
  momentum: 0.9  # sgd only
  weight_decay: 0.05
  schedule: cosine  # or step: multiply by `decay` every `decay_every` steps
  warmup: 10
  decay_every: 20000
  decay: 0.1
  val_every: 200
  val_batches: 4
  checkpoint_every: 100

svm:
  layer: auto  # or pool5, fc6, fc7. auto is fc7, or pool5 where fc7 has never been trained
  negative_iou: 0.3  # a region under this, with every object of a class, is a negative for it
  c: 0.001
  positive_weight: 2
  bias_feature: 10
  feature_norm: 20
  hard_above: -1.0001
  evict_below: -1.2
  additions: 2000  # room for new negatives per class and round
  tolerance: 0.005  # mining ends this close to the objective of a fit on all negatives
  max_passes: 8

bbox:
  enabled: true
  min_iou: 0.6  # a proposal above this is paired with its best match
  ridge_lambda: 100
  feature_norm: 20
  max_pairs: 5000  # per class, which bounds memory; null uses all
  shared_lambda: null  # fit one regressor to all classes first, with this λ; each class then corrects it

postprocess:
  nms_iou: 0.3
  refine_first: true  # false suppresses on the proposals, and then refines
  vote_iou: null  # each kept box becomes the weighted mean of those that overlap it this much
  support: 0  # with voting: confidence is multiplied by the sum of the votes to this power
  soft_nms: null  # σ: confidence is multiplied by exp(−IoU² / σ) for each better box of the class
  second_pass: 0  # this many of the best refined boxes are scored and refined again
  candidates: 4000  # the best (region, class) pairs of an image go on to suppression; null is all
  max_detections: 500  # per image

evaluation:
  metric: voc07  # or voc12, coco

report:
  pictures: 8
  similar:  # classes whose confusion counts as "similar class"
    - [bird, cat, cow, dog, horse, person, sheep]
    - [aeroplane, bicycle, boat, bus, car, motorbike, train]
    - [chair, diningtable, sofa]
