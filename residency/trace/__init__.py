"""From a Python function to a graph: kernels, split rules, tracing and NumPy's operations."""
