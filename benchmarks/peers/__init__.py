"""The contenders of the headline benchmark.

Each module has `started(workers)`: a context manager that starts the engine and gives `run(workload name, input
file, output folder)`. `python -m benchmarks.peers` times one run in a process of its own.
"""
