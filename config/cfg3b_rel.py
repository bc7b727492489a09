# pretrained/cfg3b_rel: cfg3b with relative attention and Canon layers.
extends = "cfg3b_cpu.py"
out_dir = "out/cfg3b_rel"
attention = "rel"
n_head = 3
max_iters = 16000
eval_interval = 2000
