# Robustness by the paper's method: a clean run goes on with sampled tokens, and with errors in some of its strings.
# This is pretrained/plain_gamma50. For plain_gamma10, give --gamma 0.1 --max_iters 9100 --out_dir out/plain_gamma10.
extends = "plain.py"
out_dir = "out/plain_gamma50"
init_from = "pretrained/plain_uni"
attention = "uni"
n_head = 8
gamma = 0.5
exact_targets = False
root_loss = False

batch_size = 16
max_iters = 12_000
learning_rate = 0.002
muon_rate = 0.004
warmup_iters = 50
decay_fraction = 0.8
snapshot_interval = 0
