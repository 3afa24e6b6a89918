recipe: regression:Regression
output: sweep
data: {path: points.json}
model: {width: 4, pause: 0.3}
train: {epochs: 3}
scale: {device: cpu}
sweep:
  search: grid
  concurrency: 1
  rungs: [0.5]
  space:
    train.lr: [3e-2, 1e-6, 1e-3, 5e-2]
