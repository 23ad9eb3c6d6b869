"""Errors, files, progress, text and hardware queries. Imports no other package of the project."""
