# A third leg: one long fall of the rates. It was stopped at step 5,500, and cfg3f_fall2.py goes on from there.
extends = "cfg3f_more.py"
out_dir = "out/cfg3f_fall"
init_from = "out/cfg3f_more"
seed = 2
max_iters = 30_000
eval_interval = 250
snapshot_interval = 500
