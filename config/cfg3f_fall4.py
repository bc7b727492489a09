# The rest of the fall of cfg3f_fall3.py. It has not been run to its end.
extends = "cfg3f_fall3.py"
out_dir = "out/cfg3f_fall4"
init_from = "pretrained/cfg3f_unfinished"
seed = 5
max_iters = 6_757
learning_rate = 0.000376
muon_rate = 0.000376
