recipe: gpt
output: /tmp/recipes-1/gpt/run
seed: 0
data:
  path: /tmp/recipes-1/gpt/text.txt
  val_path: null
  val_fraction: 0.2
  max_train_examples: null
  max_val_examples: null
  skip_bad: false
  cache: null
  max_length: 12
  text_column: text
  merges: 5
  tokenizer: null
model:
  init_from: null
  overrides: {}
  arch: llama
  hidden: 4
  heads: 1
  layers: 1
  feed_forward: null
  dropout: 0.0
  experts: null
  balance: 0.01
train:
  epochs: 25
  max_steps: 6
  max_steps_per_epoch: null
  batch_size: 2
  micro_batch_size: null
  lr: 0.02
  schedule: linear
  min_lr: 0.0
  warmup: 0.0
  warmup_from: 0.0
  optimizer: muon
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.1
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
