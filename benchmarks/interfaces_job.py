"""The job of `benchmarks.interfaces`, in a file that the shell can load without the benchmark's own imports."""

import aiomr

job = aiomr.Filter(lambda line: "water" in line.lower()) | aiomr.Map(str.upper)
