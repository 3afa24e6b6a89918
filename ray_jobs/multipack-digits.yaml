# A small transcriber from scratch, on one CPU core. Point data.path at what `raymill prepare multipack` wrote.
recipe: multipack
output: runs/digits
data:
  path: data/digits
  codebooks: 1  # Mimi's first codebook holds the words, and the others mostly the voice
  max_length: 512
  val_fraction: 0.1
model:
  name: arch:qwen3
  overrides:
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 24
train:
  epochs: 10
  batch_size: 2
  optimizer: muon
  lr: 4e-3
  schedule: linear
  warmup: 20
  weight_decay: 0.1
  clip: 1.0
  eval_every: 100
