# A treebank grammar: about 100k parameters on a grammar from `python cfg.py induce --input TREES > english.cfg`.
extends = "canon.py"
out_dir = "out/english"
grammar = "english.cfg"
n_layer = 2
exact_targets = False  # the chart of such an ambiguous grammar costs far more than a step of this model
batch_size = 64
max_iters = 3000
eval_interval = 1000
eval_samples = 100
