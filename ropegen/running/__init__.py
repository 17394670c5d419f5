"""`ropegen.enable` and `ropegen run`: correct and patch each model that a program loads.

`hooks` wraps the functions that finish a model, and patches it. `loading` gives the
loaders of mlx-lm and mlx-vlm a corrected config.json. Both import MLX only once the
program has, since the program may yet set what its imports depend on.
"""
