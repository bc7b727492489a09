# cfg3f on one GPU: cfg3f_cpu.py with a wider model and 6 times the tokens. UNTESTED: it has never run on a GPU.
# It has `rot` for `uni`, so that attention.py has something to read.
extends = "cfg3f_cpu.py"
out_dir = "out/cfg3f_fast"
attention = "rot"
n_layer = 12
n_head = 4
n_embd = 256

batch_size = 128
max_iters = 20_000
warmup_iters = 100

eval_interval = 2500
eval_samples = 200
snapshot_interval = 0
data_workers = 8
compile = True
