# The paper's recipe: GPT-2 small on 4.9B tokens. docs/choices.md says how sure each value is.
size = "paper"  # --attention uni gets its own shape: 8 heads, width 1024
attention = "rot"
rotary_fraction = 0.25
activation = "gelu_new"
bias = True
canon = ""
tied = False

packed = True
exact_targets = False
batch_size = 96
block_size = 512
max_iters = 100_000

muon_rate = 0
learning_rate = 3e-4
beta1 = 0.9
beta2 = 0.98
adam_eps = 1e-6
weight_decay = 0.1
grad_clip = 1.0  # ours
warmup_iters = 0
decay_fraction = 1.0

eval_interval = 2000
snapshot_interval = 10_000  # ten copies of the weights, to ask when the tree appears: 3.4 GB, or 5 GB for uni
