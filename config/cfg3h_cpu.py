# pretrained/cfg3h: the recipe of cfg3f_cpu.py, with a longer decay. It takes 2 hours on one core.
extends = "cfg3f_cpu.py"
grammar = "cfg3h"
out_dir = "out/cfg3h_cpu"
max_iters = 24_000
decay_fraction = 0.6
