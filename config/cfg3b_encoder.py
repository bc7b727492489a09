# The masked encoder that is the baseline for cfg3b_rel.py, with its shape and its tokens.
extends = "cfg3b_rel.py"
out_dir = "out/cfg3b_encoder"
objective = "masked"
exact_targets = False
