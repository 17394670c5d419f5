"""Generates exact, fast and verified rotary position embeddings for MLX."""
