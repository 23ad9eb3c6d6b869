"""Reads the public data sets in their original formats."""
