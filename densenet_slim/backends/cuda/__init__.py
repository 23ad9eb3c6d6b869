"""Triton kernels for NVIDIA GPUs, called from inside an XLA program."""
