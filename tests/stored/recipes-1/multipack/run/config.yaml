recipe: multipack
output: /tmp/recipes-1/multipack/run
seed: 0
data:
  path: /tmp/recipes-1/multipack/data
  val_path: null
  val_fraction: 0.05
  max_train_examples: null
  max_val_examples: null
  skip_bad: false
  cache: null
  max_length: 96
  text_column: text
  locales: null
  path_column: neucodec_path
  transcript_column: sentence
  speech_vocab: 64
  spaced: false
model:
  init_from: null
  overrides:
    hidden_size: 4
    intermediate_size: 4
    num_hidden_layers: 1
    num_attention_heads: 1
    num_key_value_heads: 1
    head_dim: 4
    max_position_embeddings: 128
  name: arch:qwen3
  from_scratch: false
  lora: null
train:
  epochs: 1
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
  clip: null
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
  max_examples: 256
