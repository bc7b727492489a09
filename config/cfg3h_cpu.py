# The grams recipe on a hard grammar, for a CPU. It does not learn cfg3h: see docs/performance.md.
grammar = "cfg3h"
out_dir = "out/cfg3h_cpu"
n_layer = 6
n_head = 2
canon = "AC"
grams = 5
root_loss = True

batch_size = 8
max_iters = 40_000
muon_rate = 0.005
weight_decay = 0.02
decay_fraction = 0.3

eval_interval = 2000
