# A DeBERTa-style masked encoder at the demo's scale, for probe.py.
out_dir = "out/encoder"
objective = "masked"
attention = "rel"
exact_targets = False
