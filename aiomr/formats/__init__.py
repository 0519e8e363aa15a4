"""Sources and outputs: where records come from, and how pairs are written."""
