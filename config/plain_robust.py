# pretrained/plain_gamma50: robustness by the paper's method. A clean run goes on with sampled tokens, and with errors
# in half of its strings.
extends = "plain.py"
out_dir = "out/plain_gamma50"
init_from = "pretrained/plain_rot"
attention = "rot"
gamma = 0.5
exact_targets = False
root_loss = False

batch_size = 8
max_iters = 8000
learning_rate = 0.002
muon_rate = 0.004
warmup_iters = 50
decay_fraction = 0.8
snapshot_interval = 0
