# A piano transcriber that trains in minutes on a CPU. Its data comes from:
#   raymill prepare seq2seq --audio recordings --output data/piano-16 --frames 16
recipe: seq2seq
output: runs/seq2seq-small
data:
  path: data/piano-16
  val_fraction: 0.1
model:
  hidden: 128
  heads: 4
  head_size: 32
  feed_forward: 256
  layers: 2
  dropout: 0.0
train:
  epochs: 6
  batch_size: 128
  optimizer: muon
  lr: 1e-2
  schedule: linear
  warmup: 30
  keep_checkpoints: 2
generate:
  beams: 4
  max_examples: 512
