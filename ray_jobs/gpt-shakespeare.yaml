# Reaches 2.71 bits a byte on the last tenth of tinyshakespeare in seconds, on a laptop's CPU.
recipe: gpt
output: runs/gpt-shakespeare
data:
  path: data/tinyshakespeare.txt
  val_fraction: 0.1
  merges: 1000
model:
  hidden: 96
  heads: 3
  layers: 2
train:
  max_steps: 100
  batch_size: 16
  lr: 2e-2
generate:
  prompt: "ROMEO:"
