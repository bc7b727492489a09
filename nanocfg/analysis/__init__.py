"""What the analyses share: their driver, tables, figures and comparisons, and the plumbing of each."""
