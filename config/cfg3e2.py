extends = "paper.py"
grammar = "cfg3e2"
