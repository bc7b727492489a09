# cfg3h from scratch, with the paper's own attention. It gets part of the way: see docs/performance.md.
extends = "plain.py"
grammar = "cfg3h"
out_dir = "out/cfg3h_plain"
attention = "uni"
n_layer = 12
n_head = 8
n_embd = 64

batch_size = 16
max_iters = 40_000
muon_rate = 0.004
decay_fraction = 0.3

eval_interval = 4000
eval_samples = 100
snapshot_interval = 4000
