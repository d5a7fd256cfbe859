"""This module divides the GPU's memory between the factors and the ratings."""

from typing import NamedTuple

from mfrec.backends.base import bytes_per_factor, padded
from mfrec.backends.support import conflict, could_take_fp16
from mfrec.config import Config
from mfrec.errors import Message, Unavailable
from mfrec.runtime.host import size_text

GATHER = 1 << 25  # floats in each temporary tensor of a reduction
LARGEST_PIECE = 1 << 30  # ratings. Torch sorts fewer than 2**31 elements, and the kernel counts in 32 bits.
STREAMED_PIECE = 1 << 26  # enough ratings to keep the largest GPU busy
SMALLEST_PIECE = 1 << 20  # with fewer ratings, so few are updated in parallel that the CPU is faster
USABLE = 0.9  # the fraction of the free memory that is used; the rest is left for fragmentation
_SORT_BYTES = 36  # the sort's scratch space for each rating
_ROW_BYTES = 128  # bytes per row besides its factors: its state, its location, and the sums for initialisation


class Budget(NamedTuple):
    piece: int  # the most ratings that are sorted, or trained on, in one step
    resident: int  # the ratings that stay on the device; the others are copied again for every pass


def fixed_bytes(config: Config, rows: int) -> int:
    """Return the bytes needed apart from the ratings.

    Loading, promoting and exporting each hold up to three copies of the tables, and early stopping keeps a fourth.
    """
    per_factor = bytes_per_factor(config) + 4 * config.step_rule.moments
    return (3 + bool(config.patience)) * rows * (padded(config.factors) * per_factor + _ROW_BYTES) + 16 * GATHER


def check_room(needed: int, free: int, remedy: Message) -> None:
    if needed > USABLE * free:
        cause = f"this job needs about {size_text(needed / USABLE)} on the GPU, which has {size_text(free)} free"
        raise Unavailable(cause, remedy)


def plan_memory(config: Config, rows: int, count: int, weighted: bool, free: int) -> Budget:
    """Choose the size of a piece of ratings, and how many ratings stay on the GPU.

    All ratings form one piece if that fits. Otherwise the work on a piece takes at most half of the free room, and the
    rest holds as many pieces as fit.
    """
    fixed, rating = fixed_bytes(config, rows), 16 if weighted else 12
    # The piece being trained on needs two upload buffers, two sorted copies, and the sort's scratch space.
    working, room = 4 * rating + _SORT_BYTES, int(USABLE * free) - fixed
    if count <= LARGEST_PIECE and count * (working + rating) <= room:
        piece = max(count, 1)
    else:
        piece = min(STREAMED_PIECE, max(room // (2 * working), min(count, SMALLEST_PIECE)))
    or_fp16 = Message(", or {precision:fp16}") if could_take_fp16(config, conflict) else ""
    check_room(fixed + piece * working, free, Message("Try fewer {factors}{}.", or_fp16))
    return Budget(piece, (room - piece * working) // rating)
