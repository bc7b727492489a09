# Brackets nested at most 4 deep. sample.py then tests them up to 8 deep.
grammar = "brackets"
max_depth = 4
out_dir = "out/depth"
n_layer = 2
batch_size = 64
max_iters = 2000
eval_interval = 1000
