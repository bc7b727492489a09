# One run for robustness, in two minutes on a CPU. Give each --perturb and --gamma its own --out_dir.
extends = "canon.py"
out_dir = "out/robust_cpu"
perturb = "terminal"
gamma = 0.1
exact_targets = False
n_head = 2
max_iters = 2000
eval_interval = 1000
