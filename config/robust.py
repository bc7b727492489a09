# One column of Figure 8 at the paper's scale. Give each --perturb and --gamma its own --out_dir.
extends = "cfg3b.py"
out_dir = "out/robust"
perturb = "terminal"
gamma = 0.1
