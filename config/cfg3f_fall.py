# A third leg: one long fall of the rates. pretrained/cfg3f_unfinished is its snapshot of step 5,500, in float16.
extends = "cfg3f_more.py"
out_dir = "out/cfg3f_fall"
init_from = "out/cfg3f_more"
seed = 2
max_iters = 30_000
eval_interval = 250
snapshot_interval = 500
