"""Export, and the verification that every export passes."""
