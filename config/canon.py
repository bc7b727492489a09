# The demo with Canon layers, as well as exact targets and Muon.
out_dir = "out/canon"
canon = "AC"
activation = "gelu"
muon_rate = 0.01
muon_momentum = 0.95
max_iters = 1500
eval_interval = 250
