"""Importers of slim, PyTorch and Keras weights."""
