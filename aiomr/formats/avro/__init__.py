"""Reads and writes Avro container files."""
