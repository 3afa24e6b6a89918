# The rates of the model and of the speech tokens, by Optuna.
recipe: multipack
output: runs/sweep-multipack
data:
  path: data/fleurs
  max_train_examples: 20000
train:
  batch_size: 4
  schedule: linear
  warmup: 0.03
sweep:
  search: optuna
  trials: 16
  space:
    train.lr: {loguniform: [1e-5, 1e-3]}
    train.added_lr: {loguniform: [3e-4, 3e-2]}
