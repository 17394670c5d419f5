"""Rewrites the methods that rotate. The result is right for any instance of the class."""
