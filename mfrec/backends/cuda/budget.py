"""Dividing the GPU's memory between the factors and the ratings."""

from typing import NamedTuple

from mfrec.backends.base import Job, Unavailable, padded
from mfrec.runtime.host import size_text

RATING_BYTES = 12
GATHER = 1 << 25  # floats in each temporary tensor of a reduction
LARGEST_PIECE = 1 << 30  # ratings. Torch sorts fewer than 2**31 elements, and the kernel counts in 32 bits.
STREAMED_PIECE = 1 << 26  # enough ratings to keep the largest GPU busy
SMALLEST_PIECE = 1 << 20  # with fewer, so few ratings are in flight that the CPU is faster
# For each rating of a piece: the two buffers that copies take turns on, two arranged pieces, and the sort's scratch.
_WORKING_BYTES = 4 * RATING_BYTES + 36
_ROW_BYTES = 128  # beside a row's factors: its state and place, and the sums that the start works with


class Budget(NamedTuple):
    piece: int  # the most ratings that are sorted, or trained on, in one step
    resident: int  # the ratings that stay on the device; the others are copied again for every pass


def fixed_bytes(job: Job) -> int:
    """Loading, promoting and exporting each hold up to three copies of the tables, and patience keeps a fourth."""
    config = job.config
    per_factor = 2 if config.precision == "fp16" else 4
    tables = sum(map(len, job.counts)) * (padded(config.factors) * per_factor + _ROW_BYTES)
    return (3 + bool(config.patience)) * tables + 16 * GATHER


def plan_memory(job: Job, free: int) -> Budget:
    """One piece if it fits. Else pieces that take at most half of the room, and as many of them as fit in the rest."""
    count, room = len(job.ratings), int(0.9 * free) - fixed_bytes(job)  # a tenth is left for fragmentation
    if count <= LARGEST_PIECE and count * (_WORKING_BYTES + RATING_BYTES) <= room:
        piece = count
    else:
        piece = min(STREAMED_PIECE, max(room // (2 * _WORKING_BYTES), min(count, SMALLEST_PIECE)))
    if piece * _WORKING_BYTES > room:
        needed = (fixed_bytes(job) + piece * _WORKING_BYTES) / 0.9
        cause = f"this job needs about {size_text(needed)} on the GPU, which has {size_text(free)} free"
        raise Unavailable(cause, "Try fewer --factors, or --precision fp16.")
    return Budget(piece, (room - piece * _WORKING_BYTES) // RATING_BYTES)
