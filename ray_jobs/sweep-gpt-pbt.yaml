# Population-based training tunes the learning rate as it goes, and best.yaml replays it as one run.
recipe: gpt
output: runs/sweep-gpt-pbt
data:
  path: data/tinyshakespeare.txt
  val_fraction: 0.1
  max_val_examples: 256
model:
  layers: 2
train:
  max_steps: 160
sweep:
  scheduler: pbt
  trials: 4
  space:
    train.lr: {loguniform: [1e-4, 1e-1]}
    train.weight_decay: {loguniform: [1e-3, 1]}
