"""Implementations of `nets.backend.Backend` for particular hardware."""

BACKEND_NAMES = ("auto", "tensorflow", "xla", "cpu", "cuda")  # the values of --backend
