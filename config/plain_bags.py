# pretrained/plain_bags: bags on cfg3b, with the authors' overlapping bags. Exact targets would show the model
# which tokens share a bag, so it learns from sampled tokens, with its output layer untied.
extends = "plain.py"
out_dir = "out/plain_bags"
bags = "drawn"
attention = "rot"
tied = False
exact_targets = False
root_loss = False

batch_size = 8
max_iters = 8000
eval_interval = 1000
eval_samples = 20
snapshot_interval = 0
