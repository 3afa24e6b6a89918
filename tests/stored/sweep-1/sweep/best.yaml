recipe: regression:Regression
output: /tmp/sweep-1/sweep/best
seed: 0
data:
  path: /tmp/sweep-1/points.json
  val_path: null
  val_fraction: 0.05
  max_train_examples: null
  max_val_examples: null
  skip_bad: false
  cache: /tmp/sweep-1/sweep/cache
  val_examples: 11
  slow: []
  ballast: 0
model:
  init_from: null
  dropout: 0.0
  width: 4
  pause: 0.3
  fault: ''
train:
  epochs: 3
  max_steps: null
  max_steps_per_epoch: null
  batch_size: 8
  micro_batch_size: null
  lr: 0.03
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
  eval_every: null
  patience: null
  checkpoint_every: null
  keep_checkpoints: 2
  profile: false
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
