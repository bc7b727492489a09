# The rest of that fall. It has not been run.
extends = "cfg3f_fall3.py"
out_dir = "out/cfg3f_fall4"
init_from = "pretrained/cfg3f_unfinished"
seed = 5
max_iters = 6_757
learning_rate = 0.000376
muon_rate = 0.000376
