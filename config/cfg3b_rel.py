# pretrained/cfg3b_rel: the shape and the tokens of cfg3b_rot.py, with the paper's relative attention.
extends = "cfg3b_rot.py"
out_dir = "out/cfg3b_rel"
attention = "rel"
