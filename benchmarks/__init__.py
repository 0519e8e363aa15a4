"""Speed and memory, side by side with peers. Run each as `python -m benchmarks.NAME`."""
