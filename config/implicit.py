# Bags in the embeddings, at the paper's scale: 3 terminals and 300 tokens. For the authors' bags, add --bags drawn or disjoint.
extends = "cfg3f.py"
out_dir = "out/implicit"
bags = "overlap"
bag_tokens = 300
