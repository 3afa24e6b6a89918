# A student of its teacher's first and last layer, on one GPU or a CPU. Make the data first, where every node can read it:
#   raymill prepare distill --teacher sentence-transformers/all-MiniLM-L6-v2 --corpus sentences.txt --output data/distill
recipe: distill
output: runs/distill
data:
  path: data/distill
model:
  teacher_layers: [0, -1] # null: the small student, from random weights
train:
  epochs: 12
scale:
  workers: 1
