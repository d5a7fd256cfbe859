"""Loops on each backend, and the order in which a backend visits its ratings."""

import math
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import mfrec
from mfrec.backends.base import on_host
from mfrec.config import Config
from mfrec.training.clock import Clock
from mfrec.training.loop import Loop


def random_ratings(users, items, count, seed=0):
    random = np.random.default_rng(seed)
    pairs = random.choice(users * items, count, replace=False)
    return mfrec.Ratings.from_arrays(pairs // items, pairs % items, random.integers(1, 6, count))._store


def disjoint_ratings(count):
    """No two ratings share a row, so the result is the same in any order."""
    values = np.random.default_rng(0).integers(1, 6, count)
    return mfrec.Ratings.from_arrays(np.arange(count), np.arange(count), values)._store


def exported(backend):
    return on_host(backend.export(), backend.arrays)


@contextmanager
def streaming(piece, resident=0):
    """The CUDA backend on a card that holds only this many ratings."""
    pytest.importorskip("torch"), pytest.importorskip("triton")
    from mfrec.backends.cuda import budget

    with mock.patch.object(budget, "plan_memory", lambda *_: budget.Budget(piece, resident)):
        yield


@contextmanager
def open_loop(backend, ratings, **settings):
    for module in {"cuda": ["torch", "triton"], "ray": ["ray"]}.get(backend, []):
        pytest.importorskip(module)
    config = Config(**{"factors": 7, "init_std": 0.1, "reg": 0.05, "threads": 1, **settings})
    loop = Loop(ratings, replace(config, backend=backend).resolved(), {"test": ratings}, Clock())
    try:
        yield loop
    finally:
        loop.backend.close()


def spy_on(engine, calls):
    """From now on, log each call of the engine's training kernel as (when, its visits for the reference)."""
    current = {}

    def sweep(users, items, *rest):
        current["bands"] = users, items
        return type(engine).sweep(engine, users, items, *rest)

    def spying(epoch):
        def spy(ratings, users, items, step, *rest):
            a, b = (
                next(n for n, band in own.items() if band is given)
                for own, given in zip(current["bands"], (users, items), strict=True)
            )
            user, item = engine.blocks.sides[0][a][ratings["user"]], engine.blocks.sides[1][b][ratings["item"]]
            held = [n + 2 < len(user) and user[n + 2] == user[n] != user[n + 1] for n in range(len(user))]
            visits = [(user[n], item[n], value, step.sample, not held[n]) for n, value in enumerate(ratings["value"])]
            calls.append((time.monotonic_ns(), visits))
            return type(engine)._kernel(engine, epoch)(ratings, users, items, step, *rest)

        return spy

    engine.sweep, engine._kernel = sweep, spying


def in_order(calls):
    return [visit for _, visits in sorted(calls, key=lambda call: call[0]) for visit in visits]


def run_cpu(backend, epoch):
    """Run an epoch. Returns its outcome, and its visits for the reference."""
    spy_on(backend.engine, calls := [])
    return backend.run_epoch(epoch), in_order(calls)


def run_ray(backend, epoch):
    """The workers share this machine's clock. Calls that overlap in time share no row, so either may come first."""
    import ray

    def on_workers(work):
        return ray.get([worker.__ray_call__.remote(work) for worker in backend.workers])

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the workers cannot import the tests
    on_workers(lambda worker: spy_on(worker.engine, vars(worker).setdefault("calls", [])))
    outcome = backend.run_epoch(epoch)
    return outcome, in_order(call for calls in on_workers(lambda worker: vars(worker).pop("calls")) for call in calls)


def run_cuda(backend, epoch):
    """With one program and short chunks. The visits are read off the arguments of each launch."""
    from mfrec.backends.cuda import kernel

    backend.chunk, backend.in_flight = 16, lambda _: 1
    plain = 16 - math.ceil(16 * backend.job.config.sample_share * epoch.sample)
    visits, sweep = [], kernel.sweep

    def spy(**given):
        user, item, value = (column.cpu().numpy() for column in given["ratings"])
        for first in given["order"].cpu().numpy()[: given["chunks"]] * 16 - given["shift"]:
            stop = min(first + 16, len(user))
            for n in range(max(first, 0), stop):
                visits.append((user[n], item[n], value[n], n - first >= plain, n + 1 == stop or user[n + 1] != user[n]))
        return sweep[(1,)](**given)

    with mock.patch.object(kernel, "sweep", {(1,): spy}):
        return backend.run_epoch(epoch), visits


RUNNERS = {"cpu": run_cpu, "cuda": run_cuda, "ray": run_ray}
