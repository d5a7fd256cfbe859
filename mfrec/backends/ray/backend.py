"""The driver. During an epoch it handles only references: shards of item bands go from worker to worker."""

import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, TypeVar

import numpy as np
import ray

from mfrec.backends.arrays import Arrays
from mfrec.backends.base import Epoch, Job, Outcome, State, combined
from mfrec.backends.cpu import tables
from mfrec.backends.cpu.backend import plan_for
from mfrec.backends.cpu.schedule import turns
from mfrec.backends.ray.cluster import connect, release_workers, start_workers
from mfrec.data.hold.store import Store
from mfrec.errors import InputError, MfrecError, warn
from mfrec.runtime.threads import share_out

Result = TypeVar("Result")
SHARDS_PER_WORKER = 2  # the next shard is then ready before a worker needs it
SNAPSHOT_SECONDS = 20  # a worker's death costs at most this much training, or one epoch if that is longer
MOST_DEATHS = 3  # within one operation
START_SECONDS = 600  # to wait for the cluster to place a worker


class RayBackend:
    name = "ray"

    def __init__(self, job: Job) -> None:
        config = job.config
        self.job, self._options = job, connect(config)
        self.arrays = Arrays(config.threads)
        self.device = f"{config.workers} worker(s) of {config.threads} thread(s)"
        blocks = job.ratings.blocks(plan_for(job, config.workers * SHARDS_PER_WORKER))
        if blocks.bands < config.workers:
            raise InputError(
                f"These ratings were prepared in {blocks.bands} band(s), and each worker needs one. "
                f"Lower --workers, or run 'mfrec prepare' with --bands {config.workers * SHARDS_PER_WORKER}."
            )
        self.sides = blocks.sides
        self._user_bands = share_out(blocks.bands, config.workers)
        self._item_bands = share_out(blocks.bands, min(blocks.bands, config.workers * SHARDS_PER_WORKER))
        self._blocks = [ray.put(blocks.of_users(bands)) for bands in self._user_bands]
        self._watched: dict[str, list[Any]] = {}
        self._shards: list[Any] = []
        self._bytes = 0
        # The last snapshot (each worker's users, and the shards), and what has changed them since.
        self._saved: tuple[list[Any], list[Any]] = ([], [])
        self._saved_at = 0.0
        self._since: list[Callable[[], Any]] = []
        self.workers: list[Any] = []
        self._surviving(self._start)

    def _start(self) -> None:
        """New workers, as of the last snapshot."""
        job = self.job
        self._stop(healthy=False)
        self.workers = start_workers(len(self._blocks), self._options)
        pairs = zip(self.workers, self._blocks, strict=True)
        begun = [worker.begin.remote(job.config, job.scale, own, job.group_counts) for worker, own in pairs]
        try:
            ray.get(begun, timeout=START_SECONDS)
        except ray.exceptions.GetTimeoutError:
            self._stop(healthy=False)
            raise MfrecError(f"The cluster had no room for the workers within {START_SECONDS} s.") from None
        self._restore()

    def _restore(self) -> None:
        users, self._shards = self._saved[0] or [{}] * len(self.workers), list(self._saved[1])
        ray.get([worker.load.remote(own) for worker, own in zip(self.workers, users, strict=True)])

    def _stop(self, healthy: bool) -> None:
        release_workers(self.workers, healthy)
        self.workers = []

    def _surviving(self, operation: Callable[[], Result]) -> Result:
        """If a worker dies, all go back to the snapshot, because the items have since been trained with its users."""
        for deaths in range(MOST_DEATHS + 1):
            try:
                if deaths:
                    warn("A Ray worker died. It is replaced, and training goes on from the last snapshot.")
                    self._start()
                    for change in self._since:
                        change()
                return operation()
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                while isinstance(cause, ray.exceptions.RayTaskError):  # passed on with a shard
                    cause = cause.cause
                if isinstance(cause, MfrecError):
                    raise type(cause)(str(cause)) from None
                if not isinstance(cause, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError):
                    break
        reason = str(cause).strip().partition("\n")[0]
        raise MfrecError(f"Ray failed: {reason} A run with --checkpoint can go on with --resume.")

    def _change(self, operation: Callable[[], Result]) -> Result:
        result = self._surviving(operation)
        self._since.append(operation)
        return result

    def _snapshot(self) -> None:
        def take() -> list[Any]:
            users = [worker.snapshot.remote() for worker in self.workers]
            # A worker runs its calls in order, so this answer proves the snapshot whole without fetching it.
            ray.get([worker.__ray_ready__.remote() for worker in self.workers])
            return users

        if self._since:
            self._saved = self._surviving(take), list(self._shards)
            self._since, self._saved_at = [], time.monotonic()

    def sums(self, side: int, other: np.ndarray, weight: float) -> np.ndarray:
        shared, total = ray.put(other), np.zeros((len(self.job.counts[side]), other.shape[1]), np.float32)
        for part in self._surviving(lambda: ray.get([w.sums.remote(side, shared, weight) for w in self.workers])):
            for band, sums in part.items():
                total[self.sides[side][band]] += sums
        return total

    def load(self, state: State) -> None:
        self._bytes, self._saved = 0, ([], [])
        for side, shares in enumerate((self._user_bands, self._item_bands)):
            for share in shares:
                bands = tables.pack_bands(state[side], self.job, side, {n: self.sides[side][n] for n in share})
                self._bytes += tables.factor_bytes(bands)
                self._saved[side].append(ray.put(bands))
        self._since, self._saved_at = [], time.monotonic()
        self._surviving(self._restore)

    def export(self) -> State:
        self._snapshot()
        shares = self._surviving(lambda: [ray.get(side) for side in self._saved])
        users, items = ({n: band for share in side for n, band in share.items()} for side in shares)
        return tables.unpack_bands((users, items), self.sides, self.job.config)

    def _sweep(self, epoch: Epoch) -> Outcome:
        count, outcomes = len(self._shards), []
        order = np.random.default_rng([self.job.config.seed, 8, epoch.number]).permutation(count)
        for turn, stage in product(turns(self.job.config.order, len(self.sides[0]), epoch.number), range(count)):
            for n, worker in enumerate(self.workers):
                shard = order[(stage + n * count // len(self.workers)) % count]
                sweep = worker.sweep.options(num_returns=2)
                self._shards[shard], outcome = sweep.remote(self._shards[shard], epoch, turn)
                outcomes.append(outcome)
        return combined(ray.get(outcomes), len(self.workers))

    def run_epoch(self, epoch: Epoch) -> Outcome:
        if time.monotonic() - self._saved_at > SNAPSHOT_SECONDS:
            self._snapshot()
        return self._change(partial(self._sweep, epoch))

    def _promote(self, users: np.ndarray, items: np.ndarray) -> None:
        sizes = [worker.promote_users.remote(users) for worker in self.workers]
        for n, shard in enumerate(self._shards):
            worker = self.workers[n % len(self.workers)]
            self._shards[n], size = worker.promote.options(num_returns=2).remote(shard, items)
            sizes.append(size)
        self._bytes = sum(ray.get(sizes))

    def promote(self, in_fp32: tuple[np.ndarray, np.ndarray]) -> None:
        self._change(partial(self._promote, in_fp32[0].copy(), in_fp32[1].copy()))

    def watch(self, name: str, ratings: Store) -> None:
        blocks = ratings.in_bands(self.sides, self.job.config.threads)
        self._watched[name] = [ray.put(blocks.of_users(bands)) for bands in self._user_bands]

    def score(self, name: str) -> float:
        def total() -> float:
            pairs = list(zip(self.workers, self._watched[name], strict=True))
            return sum(ray.get([worker.score.remote(own, shard) for shard in self._shards for worker, own in pairs]))

        return self._surviving(total)

    def factor_bytes(self) -> int:
        return self._bytes

    def close(self) -> None:
        self._stop(healthy=True)
        self._blocks, self._watched, self._shards, self._saved, self._since = [], {}, [], ([], []), []
