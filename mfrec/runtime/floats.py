"""Tests on large arrays of floats."""

import numpy as np


def all_finite(values: np.ndarray) -> bool:
    """By the exponent bits: NumPy's own test is slow on float16, and needs a mask as large as the array."""
    bits, sign = values.dtype.itemsize, 1 << (8 * values.dtype.itemsize - 1)
    infinity = int(np.array(np.inf, values.dtype).view(f"u{bits}"))
    return bool(
        values.view(f"i{bits}").max(initial=0) < infinity and values.view(f"u{bits}").max(initial=0) < sign + infinity
    )
