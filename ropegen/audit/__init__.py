"""Compares a port with a checkpoint's reading, and mends what differs.

`findings` compares. `keys` finds the config.json keys that make the port rotate
rightly, and `correcting` replaces the RoPE modules where keys cannot. `verdicts`,
`report` and `fixing` are the result, the text and the `--fix` folder of `ropegen audit`.
"""
