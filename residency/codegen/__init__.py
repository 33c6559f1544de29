"""Several operations as one GPU kernel: their tracing, source and launch."""
