"""What users hold: a pipeline that traces, plans, runs and compares."""
