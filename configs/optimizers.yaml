# The three optimizers, each with its own defaults.
#   mfrec experiment configs/optimizers.yaml [RATINGS --test FILE] --out DIR
name: Optimizers
data:
  - synthetic: sample
variants:
  optimizer: {optimizer: [rowwise, sgd, adam]}
seeds: [0, 1, 2]
