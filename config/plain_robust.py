# pretrained/plain_gamma50: Figure 8 by the paper's method. A clean run goes on with sampled tokens, and with errors in
# half of its strings. For pretrained/plain_gamma10, give --gamma 0.1.
extends = "plain.py"
out_dir = "out/plain_gamma50"
init_from = "pretrained/plain_rot"
attention = "rot"
gamma = 0.5
exact_targets = False
root_loss = False

batch_size = 128
max_iters = 3000
learning_rate = 0.002
muon_rate = 0.004
warmup_iters = 50
decay_fraction = 0.8
eval_interval = 1000
snapshot_interval = 0
