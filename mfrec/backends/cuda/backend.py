"""The CUDA backend. With TRITON_INTERPRET=1 the same kernel runs on the CPU, very slowly."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from mfrec.backends.base import (
    BIAS_STEP,
    WIDE,
    Epoch,
    Job,
    Outcome,
    State,
    error_limit,
    has_row_state,
    padded,
    storage_of,
)
from mfrec.backends.cuda import kernel
from mfrec.backends.cuda.table import Table
from mfrec.config import IMPLICIT, Config
from mfrec.data.store import Store, Triplets
from mfrec.errors import InputError
from mfrec.runtime.host import size_text
from mfrec.runtime.threads import cut

WARPS_PER_PROCESSOR = 32  # the most one-warp programs that a multiprocessor of sm_80 or sm_90 holds
LEAST_TURNS = 6000  # of each program in an epoch: about the updates of one row that survive the races
_GATHER = 1 << 25  # floats in the temporary tensors of a reduction


class Launch(NamedTuple):
    in_flight: int  # programs, each with one rating at a time
    chunk: int = 128  # ratings


def ratings_in_flight(ratings: int, items: int, most: int) -> int:
    """Of updates that meet on one row only one survives, so small or dense sets get few programs."""
    return max(1, min(most, ratings // LEAST_TURNS, items // 2))


def constants(config: Config, chunk: int) -> dict[str, Any]:
    """What is fixed when the kernel is compiled."""
    width, storage = padded(config.factors), storage_of(config)
    return {
        "WIDTH": width,
        "LANES": 1 << (width - 1).bit_length(),
        "CHUNK": chunk,
        "STORAGE": storage,
        "STOCHASTIC": storage != WIDE and config.rounding == "stochastic",
        "PER_ROW": has_row_state(config),
        "FROZEN": IMPLICIT * config.implicit,
    }


def needed_bytes(job: Job) -> int:
    """Sorting takes about 36 bytes a rating beside the ratings; loading or promoting, three copies of the tables."""
    per_factor = 2 if job.config.precision == "fp16" else 4
    tables = sum(map(len, job.counts)) * (padded(job.config.factors) * per_factor + 64)
    return 12 * len(job.ratings) + max(36 * len(job.ratings), 3 * tables) + 16 * _GATHER


def find_device(job: Job) -> torch.device:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "finds no GPU; check the driver with nvidia-smi" if torch.version.cuda else "is a build without CUDA"
        raise InputError(
            f"--backend cuda: Torch {torch.__version__} {cause}. Install one that fits, or use --backend cpu."
        )
    if torch.cuda.get_device_capability() < (8, 0):
        raise InputError("--backend cuda needs a GPU of compute capability 8.0 or later. Use --backend cpu.")
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if needed_bytes(job) > free:
        raise InputError(
            f"This job needs about {size_text(needed_bytes(job))} on the GPU, which has {size_text(free)} free. "
            "Use fewer --factors, --precision fp16, or --backend cpu."
        )
    return torch.device("cuda", torch.cuda.current_device())


class CudaBackend:
    name = "cuda"

    def __init__(self, job: Job) -> None:
        self.job, self._device = job, find_device(job)
        card = torch.cuda.get_device_properties(self._device) if self._device.type == "cuda" else None
        self.device = card.name if card else "Triton's interpreter on the CPU"
        most = WARPS_PER_PROCESSOR * (card.multi_processor_count if card else 1)
        self.launch = Launch(ratings_in_flight(len(job.ratings), int(np.count_nonzero(job.counts[1])), most))
        self.ratings = self._arrange(self._upload(job.ratings.batches()))
        self._shares = torch.tensor(job.counts[1] / len(job.ratings), dtype=torch.float32, device=self._device)
        self.tables: list[Table] = []
        self._watched: dict[str, list[torch.Tensor]] = {}

    def _upload(self, batches: Iterable[Triplets]) -> list[torch.Tensor]:
        parts = [[torch.tensor(column, device=self._device) for column in batch] for batch in batches]
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def _permutation(self, size: int, *seed: int) -> torch.Tensor:
        generator = torch.Generator(self._device)
        generator.manual_seed(int(np.random.default_rng([self.job.config.seed, *seed]).integers(2**62)))
        dtype = torch.int32 if size < 2**31 else torch.int64
        return torch.randperm(size, generator=generator, dtype=dtype, device=self._device)

    def _arrange(self, columns: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Shuffled, or by user and shuffled within each; and scaled. Chunks are taken in a new order every epoch."""
        order = self._permutation(len(columns[0]), 1)
        if self.job.config.order == "users":
            order = order[columns[0][order].argsort(stable=True)]
        user, item, value = (column[order] for column in columns)
        return user, item, value.sub_(self.job.scale.mean).div_(self.job.scale.unit)

    def sums(self, side: int, other: np.ndarray, weight: float) -> np.ndarray:
        source = torch.tensor(other, device=self._device)
        total = torch.zeros((len(self.job.counts[side]), other.shape[1]), device=self._device)
        for rows in cut(len(self.job.ratings), _GATHER // other.shape[1]):
            terms = source[self.ratings[1 - side][rows]] + weight * self.ratings[2][rows, None]
            total.index_add_(0, self.ratings[side][rows], terms)
        return total.cpu().numpy()

    def load(self, state: State) -> None:
        self.tables = []
        width = padded(self.job.config.factors)
        self.tables = [
            Table(rows, groups, width, self._device) for rows, groups in zip(state, self.job.groups, strict=True)
        ]

    def export(self) -> State:
        half = not any(table.wide_rows for table in self.tables)
        return self.tables[0].export(half), self.tables[1].export(half)

    def chunk_order(self, epoch: int) -> tuple[torch.Tensor, int]:
        """The order of the chunks, and how far their edges shift, so that each check samples other ratings."""
        shift = int(np.random.default_rng([self.job.config.seed, 2, epoch]).integers(self.launch.chunk))
        return self._permutation(-(-(len(self.job.ratings) + shift) // self.launch.chunk), 2, epoch), shift

    def run_epoch(self, epoch: Epoch) -> Outcome:
        config, launch = self.job.config, self.launch
        fixed, bias_step = constants(config, launch.chunk), BIAS_STEP * config.biases
        racing = self._device.type == "cuda"  # the interpreter runs one program after another
        self.tables[0].set_steps(epoch, bias_step, None)
        self.tables[1].set_steps(epoch, bias_step, self._shares * (launch.in_flight - 1) + 1e-9 if racing else None)
        order, shift = self.chunk_order(epoch.number)
        losses = torch.zeros(len(order), device=self._device)
        shapes = [
            (groups if epoch.sample else 1, kernel.REPLICAS.value, fixed["WIDTH"] + 16)
            for groups in self.job.group_counts
        ]
        sums = [torch.zeros(shape, device=self._device) for shape in shapes]
        kernel.sweep[(min(launch.in_flight, len(order)),)](
            self.ratings,
            self.tables[0].pointers(),
            self.tables[1].pointers(),
            (losses, *sums),
            order,
            len(self.job.ratings),
            len(order),
            shift,
            int(np.random.default_rng([config.seed, 4, epoch.number]).integers(2**31)),
            launch.chunk - math.ceil(launch.chunk * config.sample_share * epoch.sample),
            (epoch.lr, 1 - min(epoch.lr * config.reg, 1.0), bias_step, min(error_limit(config, self.job.scale), 1e30)),
            **fixed,
            num_warps=1,
            enable_fp_fusion=True,
        )
        loss = float(losses.sum(dtype=torch.float64))
        if not epoch.sample:
            return Outcome(loss)
        kept = [*range(config.factors), fixed["WIDTH"]]
        users, items = (side.sum(1, dtype=torch.float64)[:, kept].cpu().numpy() for side in sums)
        return Outcome(loss, (users, items), None)

    def promote(self, wide: tuple[np.ndarray, np.ndarray]) -> None:
        for table, groups in zip(self.tables, wide, strict=True):
            table.promote(groups)

    def watch(self, name: str, ratings: Store) -> None:
        self._watched[name] = self._upload(ratings.batches())

    def score(self, name: str) -> float:
        (users, items), (user, item, value), scale = self.tables, self._watched[name], self.job.scale
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for rows in cut(len(value), _GATHER // users.width):
            u, i = user[rows], item[rows]
            score = (users.gather(u) * items.gather(i)).sum(1) + users.column("bias")[u] + items.column("bias")[i]
            # Adding 0 * score keeps an infinity, which clipping would turn into a rating.
            prediction = (scale.mean + scale.unit * score.double()).clamp(scale.low, scale.high) + 0 * score
            total += (prediction - value[rows]).square().sum()
        return float(total)

    def factor_bytes(self) -> int:
        return sum(table.size() for table in self.tables)

    def close(self) -> None:
        self.tables, self.ratings, self._watched = [], (), {}
