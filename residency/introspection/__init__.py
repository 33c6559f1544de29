"""What users' Python functions can read and change."""
