"""Ratings on disk: blocks in one memory-mapped file, beside an index. docs/formats.md describes the folder."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mfrec.data.hold import sorting
from mfrec.data.hold.blocks import Bands, Blocks, Plan, block_seed, shuffle
from mfrec.data.hold.coo import in_memory
from mfrec.data.hold.ids import IdMap
from mfrec.data.hold.record import Columns, packed_dtype
from mfrec.data.hold.store import Store, Summary, held_out_count
from mfrec.errors import InputError
from mfrec.runtime.files import PathLike
from mfrec.runtime.tensorfile import Format, expect

PREPARED = Format("prepared index", 1)
INDEX, RATINGS = "mfrec-index.safetensors", "mfrec-ratings.bin"
RATING = packed_dtype()
_WITHOUT_TIMES = "A prepared folder keeps none: split the ratings first, and prepare each part."


def is_prepared(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and any(Path(path, name).exists() for name in (INDEX, RATINGS))


def _stamp(path: Path) -> tuple[int, int]:
    if not path.is_file():
        raise InputError(f"Cannot read {path}. On a cluster, every node must see the folder at this path.")
    return path.stat().st_size, path.stat().st_mtime_ns


class Cut(NamedTuple):
    """One side of a random split, which is made anew whenever a block is read."""

    held: np.ndarray  # how many of each block's ratings
    seed: int
    want_held: bool


class DiskBlocks(Blocks):
    """Stored by user, and shuffled within each. Pickling sends the path: a worker maps the file itself."""

    on_disk = True

    def __init__(self, sides: tuple[Bands, Bands], path: Path, starts: np.ndarray) -> None:
        self.sides, self.path, self.starts, self.bands = sides, path, starts, len(sides[1])
        self.sizes = np.diff(starts).reshape(self.bands, self.bands)
        self.cuts: tuple[Cut, ...] = ()
        self.shuffle_seed: int | None = None  # if training wants each block shuffled whole
        self._checked: set[tuple[int, int]] = set()
        self._stamp = _stamp(path)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "ratings"} | {"_checked": set()}

    @functools.cached_property
    def ratings(self) -> np.ndarray:  # type: ignore[override]
        if _stamp(self.path) != self._stamp:
            raise InputError(f"{self.path} has changed since it was opened.")
        if self._stamp[0] != self.starts[-1] * RATING.itemsize:
            raise InputError(f"{self.path} is damaged: its size does not fit its index. Run 'mfrec prepare' again.")
        return np.asarray(np.memmap(self.path, RATING, "r"))

    def changed(self, **attributes: Any) -> "DiskBlocks":
        """A copy on the same mapping, which stays whole even if the folder is prepared anew."""
        other = object.__new__(DiskBlocks)
        vars(other).update(vars(self) | attributes)
        return other

    def of_users(self, bands: range) -> "DiskBlocks":
        return self.changed(sizes=self.sizes * np.isin(np.arange(self.bands), bands)[:, None])

    def block(self, a: int, b: int) -> np.ndarray:
        block = super().block(a, b)
        if (a, b) not in self._checked:  # kernels check no bounds
            if not sorting.within(block, len(self.sides[0][a]), len(self.sides[1][b])):
                raise InputError(f"{self.path} is damaged: it holds an impossible rating. Run 'mfrec prepare' again.")
            self._checked.add((a, b))
        for held, seed, want_held in self.cuts:
            chosen = np.empty((held[a, b] if want_held else len(block) - held[a, b]) + 1, RATING)
            sorting.select(block, held[a, b], block_seed(seed, a, b), want_held, chosen)
            block = chosen[:-1]
        return block

    def in_order(self, a: int, b: int) -> np.ndarray:
        block = self.block(a, b)
        result = np.empty(len(block), RATING)
        sorting.interleave(block, result)
        if self.shuffle_seed is not None:
            shuffle(result, False, block_seed(self.shuffle_seed, a, b))
        return result


class Prepared(Store):
    on_disk, optional, why_no_times = True, (), _WITHOUT_TIMES

    def __init__(self, ids: tuple[IdMap, IdMap], duplicates: int, stored: DiskBlocks) -> None:
        self.ids, self.duplicates, self._stored = ids, duplicates, stored

    def __len__(self) -> int:
        return int(self._stored.sizes.sum())

    def batches(self, optional: tuple[str, ...] = ()) -> Iterator[Columns]:
        return (self._stored.columns(*cell) for cell in self._stored.cells())

    def blocks(self, plan: Plan) -> Blocks:
        if plan.exact_bands:
            return in_memory(self).blocks(plan)
        return self._stored.changed(shuffle_seed=None if plan.by_user else plan.seed)

    def in_bands(self, sides: tuple[Bands, Bands], threads: int) -> Blocks:
        return self._stored if sides is self._stored.sides else in_memory(self).in_bands(sides, threads)

    def split(self, share: float, seed: int, by: str) -> tuple[Store, Store]:
        if by != "random":
            self.need_times(f"--split {by}")
        sizes, count = self._stored.sizes, held_out_count(len(self), share)
        running = np.round(np.cumsum(sizes) * (count / len(self))).astype(np.int64)
        held = np.minimum(np.diff(running, prepend=0).reshape(sizes.shape), sizes)

        def side(want_held: bool) -> Prepared:
            cuts = (*self._stored.cuts, Cut(held, seed, want_held))
            stored = self._stored.changed(cuts=cuts, sizes=held if want_held else sizes - held)
            return Prepared(self.ids, self.duplicates, stored)

        return side(False), side(True)


def write_index(folder: Path, ratings: Prepared) -> None:
    summary, stored = ratings.summary, ratings._stored
    tensors = {"block_starts": stored.starts}
    for name, ids, bands, counts in zip(("user", "item"), ratings.ids, stored.sides, summary.counts, strict=True):
        tensors |= ids.tensors(name)
        tensors |= {f"{name}_counts": counts, f"{name}_rows": bands.rows, f"{name}_band_starts": bands.starts}
    facts = {name: getattr(summary, name) for name in Summary._fields[1:]}
    PREPARED.write(folder / INDEX, tensors, facts | {"duplicates": ratings.duplicates, "checksum": ratings.fingerprint})


def _bands(tensors: dict[str, np.ndarray], name: str, count: int) -> Bands:
    rows, starts = tensors[f"{name}_rows"], tensors[f"{name}_band_starts"]
    expect(rows.dtype == np.int32 and np.array_equal(np.sort(rows), np.arange(count + 1)), f"{name} rows")
    expect(starts[0] == 0 and starts[-1] == len(rows) and np.diff(starts).min() >= 0, f"{name} bands")
    expect(tensors[f"{name}_counts"].shape == (count,), f"{name} counts")
    return Bands(rows, starts)


def open_prepared(folder: PathLike) -> Prepared:
    """Reads the index alone."""
    with PREPARED.read(Path(folder, INDEX)) as (tensors, facts):
        ids = IdMap.from_tensors(tensors, "user"), IdMap.from_tensors(tensors, "item")
        sides, starts = (
            (_bands(tensors, "user", len(ids[0])), _bands(tensors, "item", len(ids[1]))),
            tensors["block_starts"],
        )
        expect(len(sides[0]) == len(sides[1]) and starts[0] == 0 < starts[-1] and np.diff(starts).min() >= 0, "blocks")
        stored = DiskBlocks(sides, Path(folder, RATINGS).resolve(), starts)
        ratings = Prepared(ids, int(facts["duplicates"]), stored)
        counts = tensors["user_counts"], tensors["item_counts"]
        expect(
            all(side.dtype == np.int64 and side.min() >= 0 and side.sum() == starts[-1] for side in counts), "counts"
        )
        ratings.summary = Summary(counts, *(float(facts[name]) for name in Summary._fields[1:]))
        ratings.fingerprint = str(facts["checksum"])
    len(stored.ratings)  # a missing or cut file is found now
    return ratings
