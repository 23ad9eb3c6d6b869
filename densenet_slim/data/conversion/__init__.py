"""Converts a manifest to records."""
