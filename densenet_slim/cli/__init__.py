"""The commands: one module of flags for each, and process start-up."""
