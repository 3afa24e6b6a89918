# Depth against rate, with four trials on each GPU.
recipe: distill
output: runs/sweep-distill
data:
  path: data/distill
train:
  epochs: 4
  batch_size: 32
sweep:
  search: grid
  metric: val_cosine
  gpus: 0.25
  space:
    model.layers: [2, 4]
    train.lr: [3e-4, 1e-3, 3e-3]
