extends = "paper.py"
grammar = "cfg3h"
