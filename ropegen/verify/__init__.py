"""Runs generated code and holds it to the references."""
