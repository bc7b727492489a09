# The fastest recipe that we know, on the paper's hardest grammar: 3 hours on 2 cores. It is the first leg of pretrained/cfg3f.
grammar = "cfg3f"
out_dir = "out/cfg3f_cpu"
attention = "uni"
n_layer = 10
n_head = 8
n_embd = 128
canon = "AC"
grams = 5
root_loss = True

batch_size = 16
max_iters = 28_000
muon_rate = 0.003
weight_decay = 0.02
warmup_iters = 50
decay_fraction = 0.4

eval_interval = 2000
eval_samples = 100
snapshot_interval = 4000
