"""Plans, runs and comparisons as users see them: numbers as attributes, and text to print."""
