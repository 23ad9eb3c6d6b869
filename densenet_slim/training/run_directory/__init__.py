"""A run's files: resuming, the flag file and logs."""
