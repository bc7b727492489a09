extends = "paper.py"
grammar = "cfg3j"
block_size = 1536  # the context that Part 4.1 gives this grammar; the rest is Part 1's recipe
