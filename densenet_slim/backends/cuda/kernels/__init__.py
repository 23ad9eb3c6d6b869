"""The Triton kernels. Only the compiler's subprocess imports them, which keeps Triton's LLVM apart from TensorFlow's.

Conventions:

- XLA passes nothing but pointers. So a launch's integers are in the int32 array `arguments`, whose comma-separated
  names are the constant `NAMES`, and the layers of a block share one compiled kernel.
- Images are [PIXELS, stride], with PIXELS = batch size * HEIGHT * WIDTH. A stride is a multiple of 16 channels, and
  the padding channels are finite.
- A normalization of C channels has [2, C] values at `norm_offset` in each of three float32 arrays: `affine` (gamma,
  beta), `moments` (mean, biased variance) and `coefficients` (scale = gamma / sqrt(variance + EPSILON), and
  shift = beta - mean * scale).
- A convolution has [SIDE, SIDE, C, OUTPUTS] weights at `kernel_offset` in `kernels`.
- A program computes a tile of ROWS pixels by COLUMNS channels. One matrix product sums over DEPTH channels, and
  STAGES - 1 tiles are loaded ahead. ALIGNMENT divides the channel counts, and KERNEL_ALIGNMENT the kernel offsets.
- No kernel uses atomics. Programs write partial sums, which the next launch adds in a fixed order.
"""

import importlib
from typing import Any


def import_kernel(name: str) -> Any:
    """Returns the kernel `module.function` of this package."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)
