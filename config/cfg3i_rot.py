# The first run behind pretrained/cfg3i_rot: cfg3i with rotary attention, on one CPU core. cfg3i_rot_more.py goes on.
extends = "cfg3b_rel.py"
attention = "rot"
grammar = "cfg3i"
out_dir = "out/cfg3i_rot"
batch_size = 6
muon_rate = 0.005
max_iters = 20000
