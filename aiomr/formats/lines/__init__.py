"""What the formats of text share: files as whole lines, compressed or not, and pairs as text fields."""
