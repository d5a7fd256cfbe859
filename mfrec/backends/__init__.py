"""Choosing a backend. Each is imported only once it is chosen."""

import os
from dataclasses import replace

from mfrec.backends.base import Backend, Job, conflict
from mfrec.errors import InputError, require

# Ratings * factors * epochs. Two CPU cores need some seconds for this, as do importing Torch and compiling for a GPU.
GPU_WORK = 1e11


def open_backend(job: Job) -> Backend:
    config = job.config
    if config.backend == "cuda":
        return _open_cuda(job)
    if config.backend == "ray":
        require("ray", "ray", "--backend ray")
        from mfrec.backends.ray.backend import RayBackend

        return RayBackend(job)
    passed_over = ""
    large = len(job.ratings) * config.factors * config.epochs >= GPU_WORK
    if config.backend == "auto" and large and os.environ.get("TRITON_INTERPRET") != "1":
        passed_over = conflict(replace(config, backend="cuda")) or ""
        try:
            if not passed_over:
                return _open_cuda(job)
        except InputError as error:
            passed_over = str(error)
    from mfrec.backends.cpu.backend import CpuBackend

    backend = CpuBackend(job)
    backend.device += f"; no GPU is used: {passed_over.partition('. ')[0].rstrip('.')}" if passed_over else ""
    return backend


def _open_cuda(job: Job) -> Backend:
    for module in ("torch", "triton"):
        require(module, "cuda", "--backend cuda")
    from mfrec.backends.cuda.backend import CudaBackend

    return CudaBackend(job)
