# cfg3b in the least time on a CPU. Its grams hand the model the lowest level: probe the other cfg3b runs, not this.
extends = "cfg3b_cpu.py"
out_dir = "out/cfg3b_fast"
n_embd = 64
grams = 5
root_loss = True
max_iters = 4500
