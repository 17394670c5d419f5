"""Runs kernel source on the host, where its GPU is absent."""
