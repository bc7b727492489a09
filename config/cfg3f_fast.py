# cfg3f with the canon recipe, sized for about ten minutes on one H100. UNTESTED: it has never run on a GPU,
# and its values are scaled up from CPU runs on cfg3b.
grammar = "cfg3f"
out_dir = "out/cfg3f_fast"
n_layer = 12
n_head = 4
n_embd = 256
rotary_fraction = 0.5
canon = "AC"

batch_size = 128
max_iters = 20_000
learning_rate = 0.002
muon_rate = 0.004
weight_decay = 0.02
warmup_iters = 100

eval_interval = 2500
data_workers = 8
compile = True
