"""From the state of training to the weights of a model."""

import shutil
import tempfile

import numpy as np
from numpy.typing import DTypeLike

from mfrec.backends.base import Job, Rows, State
from mfrec.data.hold.ids import IdMap
from mfrec.data.hold.store import Store
from mfrec.data.hold.tally import append_by_user
from mfrec.errors import MfrecError
from mfrec.model.weights import Seen, Side, Weights
from mfrec.runtime.threads import cut


def to_weights(state: State, job: Job) -> Weights:
    """Rows without ratings are left out: to a model they are unknown. The state's factors are used up."""
    users, items = (_side(state[n], job.ratings.ids[n], job.counts[n], job.scale.unit) for n in (0, 1))
    return Weights(users, items, job.scale, _seen(job.ratings) if job.config.keep_seen else None)


def _side(rows: Rows, ids: IdMap, counts: np.ndarray, unit: float) -> Side:
    kept = np.flatnonzero(counts)
    if len(kept) < len(ids):
        ids = ids.take(kept)
        for part in cut(len(kept), 1 << 14):  # in place: a copy would raise the peak of memory
            rows.factors[part] = rows.factors[kept[part]]
    return Side(ids, rows.factors[: len(kept)], rows.bias[kept] * np.float32(unit), counts[kept])


def _disk_array(length: int, dtype: DTypeLike) -> np.ndarray:
    """A zeroed array in a nameless temporary file, so that it counts as file cache and not as memory."""
    size = max(length, 1) * np.dtype(dtype).itemsize
    if shutil.disk_usage(tempfile.gettempdir()).free < size:
        raise MfrecError(f"{tempfile.gettempdir()} has no room for {size:,} bytes. Set TMPDIR to a larger disk.")
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=max(length, 1)))[:length]


def _seen(ratings: Store) -> Seen:
    user_counts, item_counts = ratings.summary.counts
    cursors = np.cumsum(user_counts) - user_counts
    starts = np.append(cursors[user_counts > 0], len(ratings))
    items = (_disk_array if ratings.on_disk else np.empty)(len(ratings), np.int32)
    item_index = (np.cumsum(item_counts > 0) - 1).astype(np.int32)
    for batch in ratings.batches():
        append_by_user(batch.user, batch.item, cursors, item_index, items)
    return Seen(starts, items)
