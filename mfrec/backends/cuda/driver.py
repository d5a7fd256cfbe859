"""Asking NVIDIA's driver for a GPU. This takes no Torch, whose import needs seconds and a gigabyte of memory."""

import ctypes
import sys


def has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0
