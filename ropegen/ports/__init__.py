"""Compares a port with its checkpoint, and corrects it.

A port is a model type's code in mlx-lm or mlx-vlm. `libraries` builds one without
weights, `reader` measures how each of its layers rotates, and `comparing` sets that
beside a spec. `audit` does so for a whole checkpoint, and `correcting` mends what it finds.
"""
