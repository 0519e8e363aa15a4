"""Turns Python objects into Arrow columns and back, exactly. It knows nothing of tasks, files or sorting."""
