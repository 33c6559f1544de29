"""Building `Costs`: calibrating the machine, timing kernels, and learning from real runs."""
