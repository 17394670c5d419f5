"""Decides what may be fused or swapped, and makes the classes that do it."""
