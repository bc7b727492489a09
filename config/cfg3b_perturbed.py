# pretrained/cfg3b_perturbed: the clean run of cfg3b_rot.py goes on learning, with one string in ten perturbed.
extends = "cfg3b_rot.py"
out_dir = "out/cfg3b_perturbed"
init_from = "out/cfg3b_rot"
perturb = "terminal"
gamma = 0.1
exact_targets = False
learning_rate = 1e-3
muon_rate = 0.002
max_iters = 3000
