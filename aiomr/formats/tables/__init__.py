"""What the formats with named columns share: rows as dicts, and pairs as one table."""
