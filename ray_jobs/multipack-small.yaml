# A small transcriber from scratch, on two CPU workers. Point data.path at a corpus of spoken digits.
recipe: multipack
output: runs/multipack-small
data:
  path: data/speech-digits
  max_length: 512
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
  epochs: 3
  batch_size: 2
  optimizer: muon
  lr: 4e-3
  schedule: linear
  warmup: 20
  weight_decay: 0.1
  clip: 1.0
  eval_every: 200
scale:
  workers: 2
