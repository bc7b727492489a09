"""Grammars beyond what cfg.py holds: other notations, treebanks, random families, and lengths."""
