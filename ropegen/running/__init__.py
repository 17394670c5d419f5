"""`ropegen.enable` and `ropegen run`: correct and patch each model that a program loads.

`hooks` wraps the functions that finish a model, and patches it. `loading` gives the
loaders of mlx-lm and mlx-vlm a corrected config.json, which `planning` works out and
`models` keeps. `adapters` and `prompt_caches` hold saved files to the rotation that made
them. All import MLX only once the program has, since the program may yet set what its
imports depend on.
"""
