# pretrained/cfg3f_plain: the paper's hardest grammar from scratch, with its own attention, on one GPU.
extends = "cfg3h_plain.py"
grammar = "cfg3f"
out_dir = "out/cfg3f_plain"
n_head = 8
n_embd = 256

batch_size = 224
max_iters = 24_000
muon_rate = 0.006
weight_decay = 0.04

eval_interval = 4000
data_workers = 12
