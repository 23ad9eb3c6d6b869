"""Numba kernels for x86 processors, for training and inference."""
