# The quickest way to good lists: fewer epochs, and no search for settings, since reg is given.
# Chosen on slices of training files.
goal: lists
epochs: 4
reg: 1.6
