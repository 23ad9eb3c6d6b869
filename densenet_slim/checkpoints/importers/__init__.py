"""Importers of slim, timm and Keras weights."""
