"""Joining a Ray cluster, or starting one that talks to this machine alone."""

import logging
import os
import signal
import threading
from typing import Any
from unittest import mock

import ray

from mfrec.backends.ray.worker import Worker
from mfrec.config import Config
from mfrec.errors import InputError

_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this makes Ray take the loopback address
    "RAY_USAGE_STATS_ENABLED": "0",
}
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_own_cluster = False
_idle: list[Any] = []  # workers of our own cluster, kept for the next run: one takes seconds to start


def _start_local() -> None:
    # Even with the dashboard and usage statistics off, Ray's API server asks three clouds' metadata services
    # where it runs. No option prevents that, so it is not started. Counts of 0 skip the search for accelerators.
    with (
        mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init("local", include_dashboard=False, num_cpus=0, num_gpus=0, resources={"TPU": 0}, **_QUIET)


def connect(config: Config) -> dict[str, Any]:
    """Make sure of a cluster, which then lasts as long as this process. Returns the options of a worker."""
    global _own_cluster
    if ray.is_initialized() and _own_cluster and config.address:
        ray.shutdown()
    if not ray.is_initialized():
        _idle.clear()
        handler = signal.getsignal(signal.SIGTERM)  # Ray would replace it
        try:
            ray.init(config.address, **_QUIET) if config.address else _start_local()
        except (ConnectionError, ValueError, RuntimeError) as error:
            where = f"join Ray at {config.address}" if config.address else "start Ray"
            raise InputError(f"Cannot {where}: {error}") from None
        finally:
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)
        _own_cluster = not config.address
    if _own_cluster:
        return {"num_cpus": 0}
    room = sum(int(node["Resources"].get("CPU", 0)) // config.threads for node in ray.nodes() if node["Alive"])
    if room < config.workers:
        raise InputError(
            f"The cluster has room for {room} worker(s) of {config.threads} thread(s), not for {config.workers}. "
            "Lower --workers or --threads."
        )
    return {"num_cpus": config.threads, "scheduling_strategy": "SPREAD"}


def start_workers(count: int, options: dict[str, Any]) -> list[Any]:
    return [_idle.pop() if _idle else ray.remote(Worker).options(**options).remote() for _ in range(count)]


def release_workers(workers: list[Any], healthy: bool) -> None:
    for worker in workers if ray.is_initialized() else ():
        if healthy and _own_cluster:
            worker.forget.remote()
            _idle.append(worker)
        else:
            ray.kill(worker)
