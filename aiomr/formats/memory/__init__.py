"""Sources whose records come from the host's memory, or from an earlier job's Result."""
