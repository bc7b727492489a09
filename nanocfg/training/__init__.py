"""What stands round the loop of train.py: processes, resuming, the log, and other people's models."""
