"""The examples of a run, and their input pipeline."""
