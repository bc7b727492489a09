# pretrained/cfg3b_abs: the shape and the tokens of cfg3b_rot.py, with GPT-2's absolute positions.
extends = "cfg3b_rot.py"
out_dir = "out/cfg3b_abs"
attention = "abs"
