recipe: sft
output: /tmp/recipes-2/sft/run
seed: 0
data:
  path:
  - path: /tmp/recipes-2/sft/upper.jsonl
    weight: 3.0
    name: upper
  - path: /tmp/recipes-2/sft/title.jsonl
    weight: 1.0
    name: title
  val_path: null
  val_fraction: 0.25
  max_train_examples: null
  max_val_examples: null
  skip_bad: false
  cache: null
  max_length: 2048
  text_column: text
  prompt_column: prompt
  completion_column: completion
  chat: null
  locales: null
  path_column: neucodec_path
  transcript_column: sentence
  speech_vocab: 65536
  codebooks: null
  direction: speech_to_text
  spaced: false
  genres: null
  extend_tokenizer: false
model:
  init_from: null
  overrides: {}
  chat_template: null
  teacher: null
  name: /tmp/recipes-2/sft/base
  from_scratch: false
  lora: null
  quantize: null
train:
  epochs: 3
  max_steps: 6
  max_steps_per_epoch: null
  batch_size: 2
  micro_batch_size: null
  lr: 0.02
  schedule: linear
  min_lr: 0.0
  warmup: 0.05
  warmup_from: 0.0
  optimizer: adamw
  optimizer_args: {}
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
  decay_norms: false
  clip: 1.0
  changes: []
  precision: auto
  gradient_checkpointing: null
  deterministic: false
  compile: null
  cuda_graphs: true
  eval_every: 3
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
  strategy: auto
  restarts: 3
  device: cpu
log:
  trackers: []
  project: raymill
generate:
  prompt: ''
  chat: null
  system: null
  length: 6
  temperature: 0.0
  top_p: 0.6
  top_k: 10
  seed: 0
  takes: 1
  codec: null
  max_examples: 256
  ban: []
export:
  dtype: auto
