recipe: regression:Regression
output: /tmp/run-2/run
seed: 0
data:
  path: /tmp/run-2/points.json
  val_path: null
  val_fraction: 0.05
  max_train_examples: null
  max_val_examples: null
  skip_bad: false
  cache: null
  val_examples: 11
  slow: []
  decoding: 0.0
  ballast: 0
model:
  init_from: null
  dropout: 0.0
  width: 15
  pause: 0.0
  fault: ''
train:
  epochs: 3
  max_steps: 10
  max_steps_per_epoch: null
  batch_size: 8
  micro_batch_size: null
  lr: 0.01
  schedule: constant
  min_lr: 0.0
  warmup: 2.0
  warmup_from: 0.0
  optimizer: adamw
  optimizer_args: {}
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
  decay_norms: true
  clip: 1.0
  changes: []
  precision: auto
  gradient_checkpointing: null
  deterministic: false
  compile: null
  cuda_graphs: true
  eval_every: null
  patience: null
  best_metric: val_loss
  checkpoint_every: null
  keep_checkpoints: 1
  profile: false
  callbacks: []
scale:
  engine: auto
  workers: 2
  min_workers: null
  strategy: auto
  restarts: 3
  device: cpu
log:
  trackers: []
  project: raymill
