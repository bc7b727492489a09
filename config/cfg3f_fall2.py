# More of the fall of cfg3f_fall.py, from the rates that it had reached. cfg3f_fall3.py goes on from its step 5,946.
extends = "cfg3f_fall.py"
out_dir = "out/cfg3f_fall2"
init_from = "out/cfg3f_fall/snapshots/step5500.pt"
seed = 3
max_iters = 22_000
learning_rate = 0.001225
muon_rate = 0.001225
