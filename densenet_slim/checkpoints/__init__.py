"""The model card, saving and restoring."""
