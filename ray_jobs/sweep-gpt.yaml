# A small model's tokenizer, depth and rate. It takes minutes on a CPU.
recipe: gpt
output: runs/sweep-gpt
data:
  path: data/tinyshakespeare.txt
  val_fraction: 0.1
train:
  max_steps: 200
sweep:
  trials: 16
  metric: val_bits_per_byte
  gpus: 0.25
  space:
    data.merges: [200, 1000]
    model.layers: [2, 4]
    train.lr: {loguniform: [1e-3, 1e-1]}
