# The DeBERTa-style baseline of Figures 4 and 5, at the paper's scale. The rate and the warm-up are ours.
extends = "cfg3f.py"
out_dir = "out/cfg3f_encoder"
objective = "masked"
attention = "rel"
learning_rate = 1e-4
warmup_iters = 2000
