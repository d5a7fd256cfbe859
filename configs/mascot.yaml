# The setting of the MASCOT paper (ICDM 2021): plain SGD on raw ratings, with no mean and no biases.
factors: 128
epochs: 50
optimizer: sgd
lr: 0.01
lr_decay: 0.1
reg: 0.015
reg_count: 0
biases: false
standardize: false
init_std: 0.01
order: shuffled
precision: mascot
# For ratings on another scale, such as Yahoo's 0 to 100, the paper adds:
# rescale: 1,5
