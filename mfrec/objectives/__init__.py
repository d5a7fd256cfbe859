"""One record for each loss and each optimizer. They are plain Python, and import neither NumPy nor Numba up front."""
