# pretrained/cfg3b_rot: cfg3b with rotary attention, on one CPU core.
extends = "cfg3b_cpu.py"
out_dir = "out/cfg3b_rot"
attention = "rot"
n_head = 3
max_iters = 16000
eval_interval = 2000
