"""The CUDA backend. With TRITON_INTERPRET=1 the same kernel runs on the CPU, very slowly."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from mfrec.backends.base import (
    BIAS_STEP,
    FP32,
    Epoch,
    Job,
    Outcome,
    State,
    error_limit,
    has_row_state,
    padded,
    storage_of,
)
from mfrec.backends.cuda import budget, device, kernel, races
from mfrec.backends.cuda.arrays import TorchArrays
from mfrec.backends.cuda.feed import Feed, Uploader
from mfrec.backends.cuda.pieces import pieces_to_score, pieces_to_train
from mfrec.backends.cuda.table import Table
from mfrec.config import AUDIENCE_FACTORS, Config
from mfrec.data.hold.record import Columns
from mfrec.data.hold.store import Store
from mfrec.errors import MfrecError
from mfrec.runtime.threads import cut

CHUNK = 128  # consecutive ratings that a program takes at a time
Method = TypeVar("Method", bound=Callable[..., Any])


def constants(config: Config, chunk: int) -> dict[str, Any]:
    """What is fixed when the kernel is compiled."""
    width, storage = padded(config.factors), storage_of(config)
    return {
        "TERMS": kernel.compile_terms(config.objective.terms),  # type: ignore[attr-defined]
        "UNCENTRED": config.objective.uncentred,  # type: ignore[attr-defined]
        "WIDTH": width,
        "LANES": 1 << (width - 1).bit_length(),
        "CHUNK": chunk,
        "STORAGE": storage,
        "STOCHASTIC": storage != FP32 and config.rounding == "stochastic",
        "PER_ROW": has_row_state(config),
        "FROZEN": AUDIENCE_FACTORS * config.audience_factors,
    }


def _allocating(method: Method) -> Method:
    """The budget is made once, but another process may take the GPU's memory at any time."""

    @functools.wraps(method)
    def explained(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except torch.OutOfMemoryError:
            raise MfrecError("The GPU ran out of memory. See what else uses it, or try --precision fp16.") from None

    return explained  # type: ignore[return-value]


class CudaBackend:
    name = "cuda"

    @_allocating
    def __init__(self, job: Job) -> None:
        config, gpu = job.config, device.find_device()
        self.job, self.arrays, self.chunk = job, TorchArrays(gpu), CHUNK
        self._budget = budget.plan_memory(job, device.free_bytes(gpu))
        self._uploader = Uploader(gpu, config.threads)
        pieces = pieces_to_train(job.ratings, self._budget.piece, config.seed, config.threads)
        self.ratings = Feed(self._uploader, pieces, self._budget.resident, self._arrange)
        streamed = 1 - self.ratings.resident_ratings / len(job.ratings)
        self.device = device.name_of(gpu) + (f", streaming {streamed:.0%} of the ratings" if streamed else "")
        self._groups = [self.arrays.asarray(side) for side in job.groups]
        self._item_shares = self.arrays.asarray(job.counts[1] / len(job.ratings), torch.float32)
        self._rated_items = int(np.count_nonzero(job.counts[1]))
        self._most_programs = 0  # known once the kernel is compiled
        self.tables: list[Table] = []
        self._watched: dict[str, Feed] = {}

    def _arrange(self, number: int, piece: Columns) -> Columns:
        """Shuffled, or by user and shuffled within each. Chunks are taken in a new order every epoch."""
        order = self.arrays.permutation(len(piece.user), [self.job.config.seed, 1, number])
        if self.job.config.order == "users":
            order = order.index_select(0, piece.user.index_select(0, order).argsort(stable=True))
        return piece.map(lambda column: column.index_select(0, order))

    @_allocating
    def sums(self, side: int, other: torch.Tensor, weight: float) -> torch.Tensor:
        total, scale = self.arrays.zeros((len(self.job.counts[side]), other.shape[1]), torch.float32), self.job.scale
        for piece in self.ratings:
            indices = piece.user, piece.item
            for rows in cut(len(piece.value), budget.GATHER // other.shape[1]):
                terms = other.index_select(0, indices[1 - side][rows])
                if weight:
                    terms.add_(piece.value[rows, None] - scale.mean, alpha=weight / scale.unit)
                total.index_add_(0, indices[side][rows], terms)
        return total

    @_allocating
    def load(self, state: State) -> None:
        self.tables = []  # frees the old ones first
        self.tables = [Table(rows, groups, self.arrays) for rows, groups in zip(state, self._groups, strict=True)]

    @_allocating
    def export(self) -> State:
        dtype = torch.float32 if any(table.fp32_rows for table in self.tables) else torch.float16
        return self.tables[0].export(dtype), self.tables[1].export(dtype)

    def in_flight(self, ratings: int) -> int:
        """The number of programs for a piece of this size."""
        return races.ratings_in_flight(ratings, self._rated_items, self._most_programs)

    def _launch(self, epoch: Epoch, number: int, piece: Columns, sums: list[torch.Tensor]) -> torch.Tensor:
        """Train on one piece. Returns its loss, and does not wait for it."""
        config, scale, count = self.job.config, self.job.scale, len(piece.value)
        random, bias_step = np.random.default_rng([config.seed, 4, epoch.number, number]), BIAS_STEP * config.biases
        shift = int(random.integers(self.chunk))  # of the chunks' edges, so that each check samples other ratings
        order = self.arrays.permutation(-(-(count + shift) // self.chunk), [config.seed, 2, epoch.number, number])
        losses = self.arrays.zeros(len(order), torch.float32)
        step = epoch.lr, 1 - min(epoch.lr * config.reg, 1.0), bias_step, min(error_limit(config, scale), 1e30)
        arguments = {
            "ratings": (piece.user, piece.item, piece.value),
            "users": self.tables[0].pointers(),
            "items": self.tables[1].pointers(),
            "outputs": (losses, *sums),
            "order": order,
            "count": count,
            "shift": shift,
            "salt": int(random.integers(2**31)),
            "sample_from": self.chunk - math.ceil(self.chunk * config.sample_share * epoch.sample),
            "step": tuple(map(float, step)),
            "scale": (float(scale.mean), 1 / float(scale.unit)),
            **constants(config, self.chunk),
            **kernel.OPTIONS,
        }
        if not self._most_programs:  # a launch without chunks only compiles the kernel and loads it
            compiled = kernel.sweep[(1,)](chunks=0, **arguments)
            self._most_programs = device.resident_programs(self.arrays.device, compiled)
        programs = min(self.in_flight(count), len(order))
        self.tables[1].set_steps(epoch, bias_step, races.step_boost(self._item_shares, programs))
        kernel.sweep[(programs,)](chunks=len(order), **arguments)
        return losses.sum(dtype=torch.float64)

    @_allocating
    def run_epoch(self, epoch: Epoch) -> Outcome:
        config, width = self.job.config, self.tables[0].width
        self.tables[0].set_steps(epoch, BIAS_STEP * config.biases, 1.0)
        shapes = [
            (groups if epoch.sample else 1, kernel.REPLICAS.value, width + 16) for groups in self.job.group_counts
        ]
        sums = [self.arrays.zeros(shape, torch.float32) for shape in shapes]
        numbers = np.random.default_rng([config.seed, 2, epoch.number]).permutation(len(self.ratings.sizes)).tolist()
        loss = float(sum(self._launch(epoch, n, piece, sums) for n, piece in self.ratings.arranged(numbers)))
        if not epoch.sample:
            return Outcome(loss)
        kept = [*range(config.factors), width]
        users, items = (self.arrays.to_numpy(side.sum(1, dtype=torch.float64))[:, kept] for side in sums)
        return Outcome(loss, (users, items), None)

    @_allocating
    def promote(self, in_fp32: tuple[np.ndarray, np.ndarray]) -> None:
        for table, groups in zip(self.tables, in_fp32, strict=True):
            table.promote(groups)

    @_allocating
    def watch(self, name: str, ratings: Store) -> None:
        room = self._budget.resident - sum(feed.resident_ratings for feed in (self.ratings, *self._watched.values()))
        pieces = pieces_to_score(ratings, self._budget.piece, self.job.config.threads)
        self._watched[name] = Feed(self._uploader, pieces, room, lambda _, piece: piece.map(torch.clone))

    @_allocating
    def score(self, name: str) -> float:
        (users, items), scale, total = self.tables, self.job.scale, self.arrays.zeros((), torch.float64)
        for piece in self._watched[name]:
            for rows in cut(len(piece), budget.GATHER // users.width):
                u, i = piece.user[rows], piece.item[rows]
                score = (users.gather(u) * items.gather(i)).sum(1) + users.column("bias")[u] + items.column("bias")[i]
                # Adding 0 * score keeps an infinity, which clipping would turn into a rating.
                prediction = (scale.mean + scale.unit * score.double()).clamp(scale.low, scale.high) + 0 * score
                total += (prediction - piece.value[rows]).square().sum()
        return float(total)

    def factor_bytes(self) -> int:
        return sum(table.size() for table in self.tables)

    def close(self) -> None:
        self.tables, self._watched = [], {}
        del self.ratings, self._uploader, self._groups, self._item_shares
