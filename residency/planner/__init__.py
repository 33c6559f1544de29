"""Pure functions from a graph and a machine to a frozen schedule. Nothing here touches data."""
