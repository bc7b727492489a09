# cfg3b on 2 CPU cores. In equal time uniform attention gets furthest here: its cost is linear in the length.
grammar = "cfg3b"
out_dir = "out/cfg3b_cpu"
attention = "uni"
n_layer = 8
n_embd = 96
canon = "AC"

batch_size = 4
max_iters = 6000
weight_decay = 0.02
decay_fraction = 0.9

eval_interval = 1500
eval_samples = 100
