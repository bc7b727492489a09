# pretrained/cfg3i_rot: the run of cfg3i_rot.py goes on, with larger batches and lower rates.
extends = "cfg3i_rot.py"
out_dir = "out/cfg3i_rot_more"
init_from = "out/cfg3i_rot"
batch_size = 16
learning_rate = 1e-3
muon_rate = 0.002
max_iters = 3000
eval_interval = 1000
