"""The workers of one run, and surviving their loss: snapshots, and doing again what came after the last."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import ray
from ray import exceptions

from mfrec.backends.ray.cluster import living_nodes, release_workers, start_workers
from mfrec.config import Config
from mfrec.errors import InputError, MfrecError, Unavailable, warn

Result = TypeVar("Result")
Ref = Any  # to an object in Ray's store
SNAPSHOT_SECONDS = 20  # a worker's death costs at most this much training, or one epoch if that is longer
MOST_DEATHS = 4  # within one operation. A lost node may be noticed twice: by its worker, and by its objects.
_LOSSES = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.ObjectLostError,
    exceptions.NodeDiedError,
)
_RESUME = "A run with --checkpoint can go on with --resume."


class Kept(NamedTuple):
    """The Rows of one worker's users, or of one shard of items, at some moment."""

    copies: dict[str, Ref]  # by node: two, if the workers are on more than one

    def on_one_of(self, nodes: Any) -> Ref:
        for node, ref in self.copies.items():
            if node in nodes:
                return ref
        raise MfrecError(f"The nodes that held the last snapshot are lost. {_RESUME}")


Snapshot = tuple[list[Kept], list[Kept]]


class Crew:
    """Worker n opens its share from `given[n]`. `groups` has, for each side, those of each share's rows."""

    def __init__(
        self, config: Config, open_share: Callable[[Any], Any], given: list[Ref], groups: list[list[Ref]]
    ) -> None:
        self._config, self._open_share, self._given, self._groups = config, open_share, given, groups
        self.workers: list[Any] = []
        self.nodes: list[str] = []  # of each worker
        self.living: Any = ()  # the cluster's nodes, when the workers were started
        self.shards: list[Ref] = []  # of items
        self._always: list[Callable[[], Any]] = []  # what new workers must be told
        self._saved: Snapshot | None = None
        self._saved_at = 0.0
        self._since: list[Callable[[], Any]] = []  # what has changed the rows since the snapshot
        self._broken = False  # workers were lost, and are not yet replaced and brought up to date
        try:
            self.surviving(lambda: None if self.nodes else self._start())
        except BaseException:
            self._stop(healthy=False)
            raise

    def of_share(self, number: int) -> Any:
        """The worker that looks after a share of users, or a shard of items."""
        return self.workers[number % len(self.workers)]

    def _start(self, replacing: bool = False) -> None:
        """New workers, as of the last snapshot."""
        self._stop(healthy=False)
        self.workers = start_workers(self._config, replacing)
        self.nodes, self.living = ray.get([worker.node.remote() for worker in self.workers]), living_nodes().keys()
        cards = [n if self._config.gpus else None for n in range(len(self.workers))]
        ray.get(
            [w.begin.remote(self._open_share, *own) for w, *own in zip(self.workers, self._given, cards, strict=True)]
        )
        for operation in self._always:
            operation()
        if saved := self._saved:
            self._load(lambda side, n: saved[side][n].on_one_of(self.living))
            self._saved_at = -math.inf  # some of it may have only one copy now

    def _stop(self, healthy: bool) -> None:
        release_workers(self.workers, healthy)
        self.workers = []

    def _recover(self) -> None:
        if not self._given:  # the run is over, and a model is being read from the other copies of a snapshot
            self.living = living_nodes().keys()
        else:
            self._start(replacing=True)
            for change in self._since:
                change()
        self._broken = False

    def surviving(self, operation: Callable[[], Result]) -> Result:
        """If a worker dies, all go back to the snapshot, because the items have since been trained with its users."""
        for deaths in range(MOST_DEATHS + 1):
            try:
                if self._broken:
                    self._recover()
                return operation()
            except exceptions.RayError as error:
                cause = error
                while isinstance(cause, exceptions.RayTaskError):  # passed on with a shard
                    cause = cause.cause
                if isinstance(cause, Unavailable):
                    raise InputError(f"A worker cannot use its GPU: {cause.cause}. {cause.remedy}") from None
                if isinstance(cause, MfrecError):
                    raise (InputError if isinstance(cause, InputError) else MfrecError)(str(cause)) from None
                if isinstance(cause, OSError):
                    raise cause from None
                if not isinstance(cause, _LOSSES):
                    break
                self._broken = True
                if self._given and not deaths:
                    warn("A Ray worker died. It is replaced, and training goes on from the last snapshot.")
        reason = str(cause).strip().partition("\n")[0]
        raise MfrecError(f"Ray failed: {reason} {_RESUME}")

    def tell(self, operation: Callable[[], Any]) -> None:
        """For an operation that changes what the workers know, but not their rows."""
        self.surviving(operation)
        self._always.append(operation)

    def change(self, operation: Callable[[], Result]) -> Result:
        """For an operation that changes the rows."""
        if time.monotonic() - self._saved_at > SNAPSHOT_SECONDS:
            self.snapshot()
        result = self.surviving(operation)
        self._since.append(operation)
        return result

    def _load(self, rows_of: Callable[[int, int], Any]) -> None:
        done, self.shards = (
            [self.of_share(n).load.remote(side, n, rows_of(side, n), own) for n, own in enumerate(self._groups[side])]
            for side in (0, 1)
        )
        # Each answer waits for its shard, and so shows its error without fetching it.
        ray.get(done + [self.of_share(n).has.remote(shard) for n, shard in enumerate(self.shards)])

    def load(self, rows_of: Callable[[int, int], Any]) -> None:
        """`rows_of(side, number)` gives a share's Rows. They are asked for only within this call."""
        self._saved, self._since = None, [lambda: self._load(rows_of)]
        self.surviving(self._since[0])
        self.snapshot()

    def _keep(self, number: int, rows: Ref) -> Kept:
        own = number % len(self.workers)
        others = [n % len(self.workers) for n in range(own, own + len(self.workers))]
        spare = [n for n in others if self.nodes[n] != self.nodes[own]][:1]
        return Kept({self.nodes[own]: rows} | {self.nodes[n]: self.workers[n].copy.remote(rows) for n in spare})

    def snapshot(self) -> Snapshot:
        def take() -> Snapshot:
            users = [worker.call.remote("held") for worker in self.workers]
            items = [self.of_share(n).call.remote("unpack", n, shard) for n, shard in enumerate(self.shards)]
            kept = [self._keep(*own) for own in enumerate(users)], [self._keep(*own) for own in enumerate(items)]
            copies = [copy for side in kept for own in side for copy in own.copies.items()]
            ray.get([self.workers[self.nodes.index(node)].has.remote(ref) for node, ref in copies])
            return kept

        if self._since or not self._saved:
            self._saved = self.surviving(take)
            self._since, self._saved_at = [], time.monotonic()
        return self._saved

    def close(self) -> None:
        self._stop(healthy=not self._broken)
        self._given, self._groups, self.shards, self._always, self._saved, self._since = [], [], [], [], None, []
