"""Devices copy arrays over the link and count what they copy: a CUDA GPU, or a simulated one."""
