"""Slim's interface to `densenet_slim.data`."""
