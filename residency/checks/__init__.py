"""Holding a kernel's chunks to its declaration."""
