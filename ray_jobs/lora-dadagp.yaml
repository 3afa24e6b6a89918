# An adapter that writes guitar tablature, with a token for each event. Point data.path at DadaGP.
recipe: lora
output: runs/lora-dadagp
data:
  path: data/dadagp
  extend_tokenizer: true
model:
  name: distilbert/distilgpt2
