"""NumPy's own operations, as symbolic values take them. Each says how it may be cut."""
