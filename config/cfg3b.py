extends = "paper.py"
grammar = "cfg3b"
