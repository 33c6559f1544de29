"""Arrays that are read or written a part at a time: sources, sinks and scratch files."""
