# pretrained/cfg3b_pos: the shape and the tokens of cfg3b_rot.py, with attention that depends on the distance alone.
extends = "cfg3b_rot.py"
out_dir = "out/cfg3b_pos"
attention = "pos"
