"""What a patched model is made of, and calls."""
