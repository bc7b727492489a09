# Figure 7 at the paper's scale: 3 terminals and 300 tokens. Try --bags disjoint and --bag_weights rank too.
extends = "cfg3f.py"
out_dir = "out/implicit"
bags = "overlap"
bag_tokens = 300
