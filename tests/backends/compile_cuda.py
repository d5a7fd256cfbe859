"""Compile every variant of the CUDA kernel with no GPU, and print what the compiler made of it as JSON lines.

Run as a script, in a process without TRITON_INTERPRET: python tests/backends/compile_cuda.py 90
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mfrec.backends.cuda.backend import constants
from mfrec.backends.cuda.kernel import sweep
from mfrec.config import Config

TABLE = ("*fp32", "*fp16", "*i32", "*fp32", "*i32")
SIGNATURE = {
    "ratings": ("*i32", "*i32", "*fp32"),
    "users": TABLE,
    "items": TABLE,
    "outputs": ("*fp32",) * 3,
    "order": "*i32",
    **dict.fromkeys(("count", "chunks", "shift", "salt", "sample_from"), "i32"),
    "step": ("fp32",) * 4,
}
PRECISIONS = [("fp32", "nearest"), *((p, r) for p in ("fp16", "mascot") for r in ("nearest", "stochastic"))]
PLAIN = {"optimizer": "sgd", "biases": False, "reg_count": 0}
VARIANTS = [{"factors": 128, "precision": p, "rounding": r, **model} for p, r in PRECISIONS for model in ({}, PLAIN)]
VARIANTS += [{"factors": factors, "precision": "mascot"} for factors in (7, 64, 100, 1024)]


def compile_variant(settings, capability):
    fixed = constants(Config(**settings).resolved(), 128)
    kinds = list(SIGNATURE.values())
    pointers = [(n, m) for n in range(4) for m in range(len(kinds[n]))] + [(4,)]
    signature = SIGNATURE | dict.fromkeys(fixed, "constexpr")
    source = ASTSource(sweep, signature, fixed, {path: [["tt.divisibility", 16]] for path in pointers})
    target = GPUTarget("cuda", capability, 32)
    compiled = triton.compile(source, target=target, options={"num_warps": 1, "enable_fp_fusion": True})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.run([tool, "-res-usage", cubin.name], capture_output=True, text=True, check=True).stdout
    found = {name.lower(): int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {**settings, **found, "vector_loads": len(re.findall(r"ld\.global\.cg\.v[24]", compiled.asm["ptx"]))}


if __name__ == "__main__":
    for variant in VARIANTS:
        print(json.dumps(compile_variant(variant, int(sys.argv[1]))), flush=True)
