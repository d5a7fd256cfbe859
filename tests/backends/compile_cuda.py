"""Compile every variant of the CUDA kernel with no GPU, and print what the compiler made of it as JSON lines.

Run as a script, in a process without TRITON_INTERPRET: python tests/backends/compile_cuda.py 90

The backend itself runs on CPU tensors, and each of its launches becomes a compilation for the given card. So what is
compiled is what Triton would make of the real arguments.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import mfrec
from mfrec.backends.cuda import device, kernel

PRECISIONS = [("fp32", "nearest"), *((p, r) for p in ("fp16", "mascot") for r in ("nearest", "stochastic"))]
MODELS = [{}, {"audience_factors": False}, {"optimizer": "sgd", "biases": False, "reg_count": 0}]
VARIANTS = [{"factors": 128, "precision": p, "rounding": r, **model} for p, r in PRECISIONS for model in MODELS]
# Each number of lanes, full and part empty, in the variant that needs the most registers.
VARIANTS += [{"factors": k, "precision": "mascot", "rounding": "stochastic"} for k in (7, 32, 64, 100, 200, 512, 1024)]


def usage_of(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.run([tool, "-res-usage", cubin.name], capture_output=True, text=True, check=True).stdout
    found = {name.lower(): int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {**found, "vector_loads": len(re.findall(r"ld\.global\.cg\.v[24]", compiled.asm["ptx"]))}


def main(capability):
    target, sweep, compiled = GPUTarget("cuda", capability, 32), kernel.sweep, set()
    answers = {"get_current_device": 0, "get_current_stream": 0, "get_current_target": target}
    triton.runtime.driver.set_active(SimpleNamespace(**{name: lambda *_, a=a: a for name, a in answers.items()}))
    device.find_device = lambda: torch.device("cpu")
    kernel.sweep = {(1,): lambda **given: compiled.add(sweep.warmup(grid=(1,), **given))}
    kernel.probe.warmup(torch.zeros(1, dtype=torch.int32), grid=(1,), **kernel.OPTIONS)
    ratings = mfrec.Ratings.from_arrays([1, 1, 2], [1, 2, 2], [1, 2, 3])
    for variant in VARIANTS:
        compiled.clear()
        mfrec.train(ratings, backend="cuda", epochs=3, first_check=1, **variant)
        print(json.dumps({**variant, "compilations": len(compiled), **usage_of(compiled.pop())}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
