# One run of study.sh on a CPU. It has no Canon layers, which would give every variant relative positions.
grammar = "cfg3f_mini"
batch_size = 16
max_iters = 5000
weight_decay = 0.02
decay_fraction = 0.9
eval_interval = 1000
