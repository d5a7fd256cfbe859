# The quickest way to the RMSE of a tuned LIBMF: three short epochs, and no trial of the penalty.
# Chosen on slices of training files. The default takes several times as long, and is about 1% better.
factors: 64
epochs: 3
lr: 0.21
reg: 0.01
reg_count: 2.4
init_std: 0.02
