extends = "paper.py"
grammar = "cfg3f"
