# The defaults of every network's training.
steps: 1000
auto_steps: 1000
optimizer: adamw
lr: 0.001
momentum: 0.9
weight_decay: 0.05
max_gradient_norm: null
schedule: cosine
warmup: 10
decay_every: 20000
decay: 0.1
val_every: 500
val_batches: 4
checkpoint_every: 500
