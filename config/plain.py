# cfg3b with the paper's own attention: no Canon layers and no grams. pretrained/plain_rel is
#     python train.py config/plain.py --attention rel --out_dir out/plain_rel
# and likewise plain_abs, plain_rot, plain_pos and plain_uni. For uni, also give --n_head 8.
grammar = "cfg3b"
out_dir = "out/plain_rel"
attention = "rel"
n_layer = 8
n_head = 3
n_embd = 96
root_loss = True

batch_size = 4
max_iters = 8000
weight_decay = 0.02
decay_fraction = 0.9

eval_interval = 1000
eval_samples = 50
snapshot_interval = 200
