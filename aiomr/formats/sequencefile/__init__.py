"""Reads and writes Hadoop's SequenceFiles."""
