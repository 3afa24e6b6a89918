# The default student on one GPU or a CPU. Make the data first, in a folder or bucket that every node can read:
#   raymill prepare distill --teacher Xenova/all-MiniLM-L6-v2 --corpus sentences.txt --output data/distill
recipe: distill
output: runs/distill
data:
  path: data/distill
model:
  hidden: 256
  heads: 8
  feed_forward: 768
  layers: 4
  dropout: 0.1
train:
  epochs: 10
  batch_size: 8
  lr: 3e-4
  patience: 5
scale:
  workers: 1
