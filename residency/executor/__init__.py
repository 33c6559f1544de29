"""One call on one machine: its options, its plan, and the loop that runs it."""
