"""Hadoop Streaming: external programs as the parts of a job, and a Hadoop command line as a whole job."""
