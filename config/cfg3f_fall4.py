# pretrained/cfg3f: the end of the fall, from cfg3f_fall3.py stopped at step 9,297.
extends = "cfg3f_fall3.py"
out_dir = "out/cfg3f_fall4"
init_from = "out/cfg3f_fall3"
seed = 5
max_iters = 6_757
learning_rate = 0.000376
muon_rate = 0.000376
