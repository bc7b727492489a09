# The demo in the least time on a CPU. Its grams hand the model the lowest level: probe the default run, not this.
out_dir = "out/demo_fast"
attention = "uni"
n_layer = 4
n_head = 8
canon = "AC"
grams = 5
root_loss = True
muon_rate = 0.01
max_iters = 500
decay_fraction = 0.9
