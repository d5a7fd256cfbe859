"""The rate with mfrec and LIBMF both compiled for AVX2 alone."""

import json
import sys
from pathlib import Path

from benchmarks.common import table, watch

TARGET = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c", "LIBMF_BUILD": "haswell"}


def run():
    rates = watch(sys.executable, "-m", __name__, PYTHONPATH=str(Path(__file__).parents[1]), **TARGET).json
    ratio = f"{rates['mfrec'] / rates['LIBMF']:.2f}"
    yield "avx2", table(["Both held to AVX2", "mfrec / LIBMF"], [["ML-10M shape, k=128", ratio]])


if __name__ == "__main__":
    from benchmarks.rate import measure
    from mfrec.backends.cpu.simd import instruction_set

    assert instruction_set() == "avx2"
    print(json.dumps(measure("ML-10M shape", 128, False)))
