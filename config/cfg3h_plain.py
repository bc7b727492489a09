# pretrained/cfg3h_plain: cfg3h from scratch, with the paper's own attention, on one GPU.
grammar = "cfg3h"
out_dir = "out/cfg3h_plain"
attention = "rot"
n_layer = 12
n_head = 4
n_embd = 128
root_loss = True

batch_size = 192
max_iters = 9000
learning_rate = 0.002
muon_rate = 0.008
weight_decay = 0.03
warmup_iters = 100
decay_fraction = 0.6

eval_interval = 1500
data_workers = 8
compile = True
