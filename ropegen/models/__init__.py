"""Reads how a checkpoint rotates. `checkpoint.py` is the way in."""
