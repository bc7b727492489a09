# Bags in the embeddings, in a minute or two on a CPU. Exact targets would give tokens of one group the very same
# gradient from the output side, and so plant the result: this learns from sampled tokens, as the paper does.
extends = "canon.py"
out_dir = "out/implicit_cpu"
bags = "overlap"
bag_tokens = 300
exact_targets = False
