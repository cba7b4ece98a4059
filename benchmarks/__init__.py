"""Side-by-side timings. `python -m benchmarks` runs all, and `python -m benchmarks.<name>` runs one."""
