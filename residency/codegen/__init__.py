"""Runs of elementwise operations as one GPU kernel: their tracing, source and launch."""
