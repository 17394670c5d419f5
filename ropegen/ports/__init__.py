"""Says how a port rotates. A port is a model type's code in mlx-lm or mlx-vlm.

`libraries` builds one without weights, `tracing` finds its calls of RoPE modules,
`measuring` measures a module, and `reader` joins the three. `comparing` sets a measured
rotation beside a spec, and `fitting` writes it as one.
"""
