"""Choosing a backend. Each is imported only once it is chosen."""

import importlib
import os
from dataclasses import replace
from typing import cast

from mfrec.backends.base import Backend, Job, Unavailable
from mfrec.backends.cuda.driver import has_gpu
from mfrec.backends.support import conflict
from mfrec.config import Config
from mfrec.errors import InputError, how_to_install, require

# Ratings * factors * epochs. Two CPU cores need some seconds for this, as do importing Torch and compiling for a GPU.
GPU_WORK = 1e11


def check_runnable(config: Config) -> None:
    """Refuse settings that do not go together, or a backend that this host cannot run, before any data is read."""
    if config.backend != "ray" and (config.workers or config.address):
        raise InputError("--workers and --address need --backend ray.")
    if reason := conflict(config):
        raise InputError(reason)
    if config.backend == "ray":
        require("ray", "ray", "--backend ray")
    if config.backend == "cuda":
        _require_torch()
        from mfrec.backends.cuda.device import find_device

        find_device()


def open_backend(job: Job) -> Backend:
    config = job.config
    if config.objective.solver == "als":
        from mfrec.backends.cpu.als_solver import AlsSolver

        return cast(Backend, AlsSolver(job))  # its loss needs nothing that a Backend has beyond a Solver
    if config.solver == "gibbs":
        from mfrec.backends.cpu.gibbs_solver import GibbsSolver

        return cast(Backend, GibbsSolver(job))  # likewise
    if config.backend == "cuda":
        return _open_cuda(job)
    if config.backend == "ray":
        from mfrec.backends.ray.backend import RayBackend

        return RayBackend(job)
    passed_over = ""
    large = len(job.ratings) * config.factors * config.epochs >= GPU_WORK
    if config.backend == "auto" and large and os.environ.get("TRITON_INTERPRET") != "1":
        passed_over = (conflict(replace(config, backend="cuda")) or "").rstrip(".")
        passed_over = passed_over or ("" if has_gpu() else "NVIDIA's driver finds none, or is not installed")
        try:
            if not passed_over:
                return _open_cuda(job)
        except Unavailable as error:
            passed_over = error.cause
    from mfrec.backends.cpu.backend import CpuBackend

    backend = CpuBackend(job)
    backend.device += f"; no GPU is used: {passed_over}" if passed_over else ""
    return backend


def _require_torch() -> None:
    for module in ("torch", "triton"):
        try:
            importlib.import_module(module)
        except (ImportError, OSError) as error:  # OSError: a CUDA library that Torch links to is missing
            raise Unavailable(f"{module} cannot be imported ({error})", f"{how_to_install('cuda')}.") from None


def _open_cuda(job: Job) -> Backend:
    if job.weighted:
        raise Unavailable("its kernel takes no weights", "Leave them out of --columns.")
    _require_torch()
    from mfrec.backends.cuda.backend import CudaBackend

    return CudaBackend(job)
