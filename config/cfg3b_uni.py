# pretrained/cfg3b_uni: cfg3b_cpu.py, with the tokens of cfg3b_rot.py.
extends = "cfg3b_cpu.py"
out_dir = "out/cfg3b_uni"
max_iters = 16000
eval_interval = 2000
