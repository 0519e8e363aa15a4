"""Partitions, sorts, combines, spills and merges blocks by their sort bytes. It knows no tasks or Python types."""
