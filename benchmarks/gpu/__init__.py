"""The trainer's XLA program beside PyTorch, on a GPU host that has JAX but no TensorFlow."""
