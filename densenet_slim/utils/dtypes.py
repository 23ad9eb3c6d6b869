"""NumPy dtypes by name, including bfloat16."""

import numpy as np


def get_dtype(name: str) -> np.dtype:
    """Returns `np.dtype(name)`. Only 'bfloat16' imports ml_dtypes, which takes longer than loading a model."""
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)
