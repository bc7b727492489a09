# The standard race, for sweep.py. It has no Canon layers or grams, which would give every entrant relative positions.
# race.csv has the results of the entrants that ship.
grammar = "cfg3f_mini"
out_dir = "out/race"
batch_size = 16
max_iters = 4000
weight_decay = 0.02
decay_fraction = 0.9
eval_interval = 400
dtype = "float32"
