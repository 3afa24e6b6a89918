# The rate and dropout, by note F1, for a night.
recipe: seq2seq
output: runs/sweep-seq2seq
data:
  path: data/piano
train:
  epochs: 4
generate:
  beams: 4
sweep:
  trials: 12
  metric: val_note_f1
  time_budget: 28800
  space:
    train.lr: {loguniform: [3e-5, 3e-3]}
    model.dropout: [0.0, 0.1]
