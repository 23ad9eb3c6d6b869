"""The training kernels, as TensorFlow ops."""
