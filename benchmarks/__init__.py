"""Speed and memory, measured side by side. Run each with `python -m benchmarks.NAME`."""
