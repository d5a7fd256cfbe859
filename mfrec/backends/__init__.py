"""Choosing a backend. Each is imported only once it is chosen."""

from mfrec.backends.base import Backend, Job


def open_backend(job: Job) -> Backend:
    from mfrec.backends.cpu.backend import CpuBackend

    return CpuBackend(job)
