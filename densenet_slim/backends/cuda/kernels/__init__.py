"""The Triton kernels. Only the compiler's subprocess imports them, which keeps Triton's LLVM apart from TensorFlow's.

XLA passes nothing but pointers, so the integers of a launch are in the int32 array `arguments`, and the layers of a
block share one compiled kernel. Images are [pixels, stride], where the stride is a multiple of 16 channels and the
padding is finite. For a normalization of C channels, `affine` holds gamma and beta, `coefficients` the scale and
shift, and `moments` the mean and biased variance: 2C values from the same offset. No kernel uses atomics: programs
write partial sums, which the next launch adds in a fixed order, so that results are repeatable.
"""

import importlib
from typing import Any


def import_kernel(name: str) -> Any:
    """Returns the kernel `module.function` of this package."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)
