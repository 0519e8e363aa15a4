"""Runs one attempt at a time: the adapters between user code and the shuffle."""
