# The full-size piano transcriber: T5 with 8 layers on each side, on 127-frame segments. For a GPU.
# It reads the research script's TFRecord files as they are, or the shards of:
#   raymill prepare seq2seq --audio recordings --output data/piano
recipe: seq2seq
output: runs/seq2seq
data:
  path: data/piano
train:
  epochs: 40
  batch_size: 128
  lr: 1e-4
generate:
  beams: 32
