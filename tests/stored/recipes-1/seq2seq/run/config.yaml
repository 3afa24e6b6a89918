recipe: seq2seq
output: /tmp/recipes-1/seq2seq/run
seed: 0
data:
  path: /tmp/recipes-1/seq2seq/data
  val_path: null
  val_fraction: 0.5
  max_train_examples: null
  max_val_examples: null
  skip_bad: false
  cache: null
  frames: null
  bins: null
  features: null
  inputs_feature: inputs_embeds
  labels_feature: labels
  recording_feature: recording
  vocab_size: null
model:
  init_from: null
  hidden: 4
  heads: 1
  head_size: 4
  feed_forward: 4
  layers: 1
  dropout: 0.0
  relative_buckets: 32
  projection: null
  positions: true
train:
  epochs: 40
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
  weight_decay: 0.0
  decay_norms: true
  clip: 1.0
  precision: auto
  gradient_checkpointing: false
  compile: null
  cuda_graphs: true
  eval_every: 3
  patience: null
  checkpoint_every: 3
  keep_checkpoints: 10
  profile: false
  label_smoothing: 0.0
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
generate:
  beams: 2
  max_tokens: null
  max_examples: 512
  note_seconds: 0.25
  velocity: 80
