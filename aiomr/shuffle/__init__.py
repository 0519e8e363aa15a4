"""Partition, sort, combine, spill and merge, a column at a time. Nothing here knows of tasks."""
