# The rank, the rate and the tokenizer. Bits per byte compare across tokenizers.
recipe: lora
output: runs/sweep-lora
data:
  path: data/dadagp
train:
  epochs: 1
sweep:
  trials: 12
  metric: val_bits_per_byte
  space:
    data.extend_tokenizer: [false, true]
    model.lora.r: [8, 32]
    train.lr: {loguniform: [1e-4, 1e-2]}
