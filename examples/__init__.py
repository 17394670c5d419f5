"""Run each from the repository root, as `python -m examples.NAME`."""
