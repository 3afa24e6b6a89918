# Population-based training finds a schedule for the learning rate, and best.yaml replays it as one run.
recipe: gpt
output: runs/sweep-gpt-pbt
data:
  path: data/tinyshakespeare.txt
  val_fraction: 0.1
model:
  layers: 2
train:
  max_steps: 240
  schedule: constant
sweep:
  scheduler: pbt
  trials: 8
  space:
    train.lr: {loguniform: [1e-4, 1e-1]}
    train.weight_decay: {loguniform: [1e-3, 1]}
