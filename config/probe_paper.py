# For probe.py: the paper's settings, as its replications quote them.
heads = 16
position_size = 1024
batch_size = 60
max_iters = 30_000
learning_rate = 0.003
weight_decay = 0.001
settle = False
whiten = False
solver = "adamw"
