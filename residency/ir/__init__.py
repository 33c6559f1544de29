"""The graph of a call: its values, operations and steps, and how each may be cut."""
