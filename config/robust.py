# One run for robustness, at the paper's scale. Give each --perturb and --gamma its own --out_dir.
extends = "cfg3b.py"
out_dir = "out/robust"
perturb = "terminal"
gamma = 0.1
