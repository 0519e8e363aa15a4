"""Everything that runs on the caller's event loop: a job's life from `submit` to its Result."""
