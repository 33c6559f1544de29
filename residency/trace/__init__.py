"""From a Python function to a graph: the tracer, and kernels' declarations."""
