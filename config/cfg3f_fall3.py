# More of the fall, from cfg3f_fall2.py stopped at step 5,946. cfg3f_fall4.py goes on from its step 9,297.
extends = "cfg3f_fall.py"
out_dir = "out/cfg3f_fall3"
init_from = "out/cfg3f_fall2"
seed = 4
max_iters = 16_054
learning_rate = 0.000894
muon_rate = 0.000894
gradient_accumulation_steps = 8  # small pieces stay in a CPU's cache
