"""What text, CSV and JSON Lines share: reading a file as whole lines, and writing values as text fields."""
