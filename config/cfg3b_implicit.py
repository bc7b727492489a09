# pretrained/cfg3b_implicit: bags on cfg3b, with the authors' uneven weights. Exact targets show the output layer
# which tokens share a bag, so that is untied: the embeddings learn from what the model reads alone.
extends = "cfg3b_cpu.py"
out_dir = "out/cfg3b_implicit"
bags = "disjoint"
bag_weights = "linear"
exact_targets = True
tied = False
max_iters = 5000
eval_interval = 2500
