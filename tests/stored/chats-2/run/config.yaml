recipe: lora
output: /tmp/chats-2/run
seed: 0
data:
  path: /tmp/chats-2/data
  val_path: null
  val_fraction: 0.2
  max_train_examples: null
  max_val_examples: null
  skip_bad: true
  cache: null
  max_length: 48
  text_column: text
  locales: null
  path_column: neucodec_path
  transcript_column: sentence
  speech_vocab: 65536
  spaced: false
  genres: null
  extend_tokenizer: false
model:
  init_from: null
  overrides: {}
  name: /tmp/chats-2/base
  from_scratch: false
  lora:
    r: 2
    alpha: 32.0
    dropout: 0.1
    targets: null
train:
  epochs: 10
  max_steps: 3
  max_steps_per_epoch: null
  batch_size: 1
  micro_batch_size: null
  lr: 0.001
  schedule: constant
  min_lr: 0.0
  warmup: 0.0
  warmup_from: 0.0
  optimizer: adamw
  optimizer_args: {}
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
  eval_every: 100
  patience: null
  best_metric: val_loss
  checkpoint_every: 3
  keep_checkpoints: 2
  profile: false
  callbacks: []
  added_lr: null
scale:
  engine: auto
  workers: 1
  min_workers: null
  strategy: ddp
  restarts: 3
  device: auto
log:
  trackers: []
  project: raymill
generate:
  prompt: ''
  chat: null
  length: 256
  temperature: 1.0
  top_p: 0.6
  top_k: 10
  seed: 0
  max_examples: 256
  ban: []
export:
  dtype: auto
