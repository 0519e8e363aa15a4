"""Hadoop Streaming: runs external programs in a job, and translates Hadoop's command lines into jobs."""
