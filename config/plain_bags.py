# pretrained/plain_bags: cfg3b with the authors' overlapping bags. Exact targets would show the model which tokens
# share a bag, so it learns from sampled tokens. Its output layer is untied, so the embeddings learn from reading alone.
extends = "plain.py"
out_dir = "out/plain_bags"
bags = "drawn"
attention = "rot"
tied = False
exact_targets = False
root_loss = False

batch_size = 16
max_iters = 2000
weight_decay = 0.1
eval_interval = 500
eval_samples = 20
snapshot_interval = 0
