"""Runs an external program as a mapper, a combiner or a reducer."""
