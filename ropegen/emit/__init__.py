"""Variants to the text of a generated folder, and that text to the disk."""
