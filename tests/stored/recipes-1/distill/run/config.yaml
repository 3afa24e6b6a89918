recipe: distill
output: /tmp/recipes-1/distill/run
seed: 0
data:
  path: /tmp/recipes-1/distill/data
  val_path: null
  val_fraction: 0.2
  max_train_examples: null
  max_val_examples: null
  skip_bad: false
  cache: null
  unk_rate: 0.25
model:
  init_from: null
  hidden: 4
  heads: 1
  feed_forward: 4
  layers: 1
  positions: 32
  dropout: 0.0
train:
  epochs: 10
  max_steps: 6
  max_steps_per_epoch: null
  batch_size: 2
  micro_batch_size: null
  lr: 0.02
  schedule: constant
  min_lr: 0.0
  warmup: 0.0
  warmup_from: 0.0
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
  decay_norms: true
  clip: 1.0
  precision: auto
  gradient_checkpointing: false
  compile: null
  cuda_graphs: true
  eval_every: 3
  patience: 5
  checkpoint_every: 3
  keep_checkpoints: 2
  profile: false
  cosine_weight: 0.1
scale:
  engine: auto
  workers: 1
  min_workers: null
  strategy: ddp
  restarts: 3
  device: cpu
log:
  trackers: []
  project: raymill
export:
  batched: false
