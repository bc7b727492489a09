# The rest of the fall of cfg3f_fall2.py, from the rates that it had reached. It has not been run.
extends = "cfg3f_fall.py"
out_dir = "out/cfg3f_fall3"
init_from = "pretrained/cfg3f_unfinished"
seed = 4
max_iters = 16_054
learning_rate = 0.000894
muon_rate = 0.000894
