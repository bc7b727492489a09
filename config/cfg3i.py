extends = "paper.py"
grammar = "cfg3i"
