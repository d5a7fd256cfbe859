"""Learning the blend's weights, for lists without seen items and for lists with them."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mfrec.config import Config, Run
from mfrec.data.hold.coo import Coo
from mfrec.data.hold.sparse import SparseRows
from mfrec.data.hold.splits import times_are_positions
from mfrec.fitting.choices import Choices, fit_weights
from mfrec.methods.als.examples import Examples, examples_of
from mfrec.methods.als.settings import FEWEST, sample_of
from mfrec.methods.als.trust import DISCOUNTS, trusted
from mfrec.model.blending.tables import neighbours_of
from mfrec.model.parts import Blend, Neighbours, Strength
from mfrec.model.parts.blend import BENDS, DENSE, GATES, SPARSE, VECTORS, plain_weights
from mfrec.model.weights import Weights
from mfrec.runtime.threads import cut, parallel, single_blas

SAMPLE = 4_000_000  # events, counted as in settings.py
# A user's candidates are their best items by the weights so far, and random ones that keep all others from rising.
BEST, RANDOM = 112, 16
RANDOM_WEIGHT = 0.003  # of the catalogue, that they stand for. More would trade a list's top for its tail.
PENALTY = 2.0  # users' worth of trust in the fixed weights
FEWEST_USERS = 100  # who want one of their candidates. With fewer, the weights stay fixed.
LEAST_REPEATS = 0.02  # of the wanted items. With fewer, seen items are scored like any others.
CHUNK = 96  # users, whose candidates stay in the cache
_IDEAL = np.cumsum(DISCOUNTS, dtype=np.float32)  # the best DCG@10, by the number of wanted items


class Task(NamedTuple):
    model: Weights
    examples: Examples
    rows: slice
    split: str | None  # how the slice of these users was cut; None for visitors


def split_of(events: Coo, run: Run) -> str | None:
    """None stands for both time and last. Logs with positions for times are made to predict the next event."""
    if "time" not in events.optional:
        return "random"
    if run.split in (None, "last") and (run.holdout == 1 or times_are_positions(events)):
        return "next"
    return run.split


def fixed_weights(config: Config, repeats: bool) -> np.ndarray:
    """Where learning starts, and what it is drawn toward."""
    weights = plain_weights(config.trend)
    weights[0, VECTORS + 2] = 0.3
    for n, signal in enumerate(SPARSE):
        weights[0, DENSE + n * len(BENDS) + 1] = 0.1 if signal.table else 0.3 * repeats
    return weights


def with_neighbours(weights: Weights, threads: int) -> Weights:
    strength = weights.part(Strength)
    assert weights.events and strength
    return weights.with_parts(neighbours_of(weights.events, strength, len(weights.ids[1]), threads))


def _choices(task: Task, blends: np.ndarray, used: np.ndarray) -> list[Choices]:
    """For each blend, of those users who want one of their best candidates. A hit weighs what it can add to NDCG."""
    model, examples, rows, _ = task
    signals, numbers, items = model.signals, np.arange(rows.start, rows.stop), len(model.ids[1])
    events, wanted, count = examples.events.of(numbers), examples.wanted.of(numbers), min(BEST, items)
    users, is_best = signals.users(examples.vectors[rows], events), np.arange(count + RANDOM) < count
    others = np.random.default_rng(rows.start).integers(items, size=(len(numbers), RANDOM), dtype=np.int32)
    shifts, row, parts = np.where(is_best, 0, np.log(RANDOM_WEIGHT * items / RANDOM)), wanted.row_of_each(), []
    for with_seen, (candidates, columns) in enumerate(
        zip(*signals.candidates(users, blends, count, others), strict=True)
    ):
        skipped = SparseRows.empty(len(numbers)) if with_seen else events.seen
        pairs = np.arange(len(numbers)).repeat(len(is_best)), candidates.ravel()
        is_wanted, unusable = (listed.holds(*pairs).reshape(candidates.shape) for listed in (wanted, skipped))
        unusable[:, count:] |= (others[:, :, None] == candidates[:, None, :count]).any(2)
        possible = np.bincount(row[~skipped.holds(row, wanted.indices)], minlength=len(numbers))
        targets = (is_wanted & ~unusable & is_best) / _IDEAL.take(possible - 1, mode="clip")[:, None]
        found, sizes = targets.any(1), np.where(unusable, -np.inf, shifts).astype(np.float32)
        parts.append(Choices(columns[found].take(used, 2), users.gates[found], sizes[found], targets[found]))
    return parts


def _improved(blend: np.ndarray, fixed: np.ndarray, parts: list[Choices], threads: int) -> np.ndarray:
    variances = np.mean([part.columns[::4].var(1).mean(0) for part in parts], 0)
    return fit_weights(parts, blend, fixed, np.tile(PENALTY * variances.clip(min=1e-4), (GATES, 1)), threads)


def _learnt(tasks: list[Task], fixed: np.ndarray, config: Config) -> np.ndarray:
    """A first round, on a quarter of the users, finds candidates that are more like the final lists."""
    used, blends = np.unique(np.concatenate([task.model.signals.used_columns for task in tasks])), fixed.copy()
    for is_last, some in enumerate((tasks[:: np.clip(len(tasks) // 6, 1, 4)], tasks)):
        with single_blas():
            found = parallel(lambda task: _choices(task, blends, used), some, config.threads)
        for blend, prior, of_tasks in zip(blends, fixed, zip(*found, strict=True), strict=True):
            parts = [part for part in of_tasks if len(part.columns)]
            if sum(len(part.columns) for part in parts) >= FEWEST_USERS:
                blend[:, used] = _improved(blend[:, used], prior[:, used], parts, config.threads)
            if is_last:
                slices: dict[str, list[Choices]] = {}
                for part, task in zip(of_tasks, tasks, strict=True):
                    if task.split and len(part.columns):
                        slices.setdefault(task.split, []).append(part)
                blend[:, used] = trusted(blend[:, used], plain_weights(config.trend)[:, used], slices)
    return blends


def learn_blend(events: Coo, config: Config, split: str | None) -> Blend:
    sample, tasks, repeats = sample_of(events, config.seed, SAMPLE), list[Task](), list[np.ndarray]()
    for cut_by in ([split] if split else ["time", "last"]) if len(sample) >= FEWEST else []:
        model, users, visitors = examples_of(sample, config, cut_by)
        model = with_neighbours(model, config.threads)
        for examples, label in ((users, cut_by), (visitors, None)):
            tasks += [Task(model, examples, rows, label) for rows in cut(len(examples.vectors), CHUNK)]
            repeats.append(examples.events.seen.holds(examples.wanted.row_of_each(), examples.wanted.indices))
    repeating = np.concatenate(repeats).mean() > LEAST_REPEATS if tasks else events.has_repeats
    blends = np.stack([fixed_weights(config, with_seen) for with_seen in (False, True)[: 1 + repeating]])
    blends = _learnt(tasks, blends, config) if tasks else blends
    return Blend(blends[[0, -1]], split, len(events))


class Blender:
    """Adds the blend to each model of a run. Its weights are learnt once, when the first model needs them."""

    def __init__(self, events: Coo, config: Config, run: Run) -> None:
        self._learn = functools.cache(lambda: learn_blend(events, config, split_of(events, run)))
        self._threads, self._size = config.threads, 0
        self._neighbours: Neighbours | None = None

    def __call__(self, weights: Weights) -> Weights:
        """A model has either the training events or all of them, so their number tells when the tables change."""
        blend, size = self._learn(), int(weights.counts[0].sum())
        if size != self._size:
            self._size, self._neighbours = size, with_neighbours(weights, self._threads).part(Neighbours)
        return weights.with_parts(self._neighbours, replace(blend, events=size))
