extends = "paper.py"
grammar = "cfg3g"
