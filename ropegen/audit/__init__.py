"""Compares a port with a checkpoint's reading, and mends what differs.

`findings` compares. `keys` finds the config.json keys that make the port rotate
rightly, and `correcting` replaces the RoPE modules where keys cannot. `verdicts` is
the result of `ropegen audit`, `report` and `advice` are its text, and `fixing` writes the keys.
"""
