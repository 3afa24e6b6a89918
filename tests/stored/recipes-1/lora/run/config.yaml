recipe: lora
output: /tmp/recipes-1/lora/run
seed: 0
data:
  path: /tmp/recipes-1/lora/data
  val_path: null
  val_fraction: 0.3
  max_train_examples: null
  max_val_examples: null
  skip_bad: false
  cache: null
  max_length: 24
  text_column: text
  genres: null
  extend_tokenizer: true
model:
  init_from: null
  overrides: {}
  name: /tmp/recipes-1/lora/base
  from_scratch: false
  lora:
    r: 2
    alpha: 32.0
    dropout: 0.0
    targets: null
train:
  epochs: 10
  max_steps: 6
  max_steps_per_epoch: null
  batch_size: 2
  micro_batch_size: null
  lr: 0.02
  schedule: linear
  min_lr: 0.0
  warmup: 0.0
  warmup_from: 0.0
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
  decay_norms: false
  clip: 1.0
  precision: auto
  gradient_checkpointing: false
  compile: null
  cuda_graphs: true
  eval_every: 3
  patience: null
  checkpoint_every: 3
  keep_checkpoints: 2
  profile: false
  added_lr: null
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
  prompt: ''
  chat: null
  length: 6
  temperature: 0.0
  top_p: 0.6
  top_k: 10
  seed: 0
  ban: []
