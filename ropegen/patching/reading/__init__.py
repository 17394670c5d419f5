"""Finds out what a model's code computes, by calling it."""

from ropegen.patching.reading.modules import model_specs

__all__ = ["model_specs"]
