"""Cutting an epoch into tasks for threads."""

from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from mfrec.runtime.threads import cut

Cell = tuple[int, int]
LONGEST_TASK = 1 << 26  # in ratings * factors. It takes some milliseconds, so an interrupt is seen soon.
SHORTEST_TASK = 1 << 20  # a shorter task takes less time than waking a thread for it


class Turn(NamedTuple):
    """One of several rotations in an epoch, each over its own slice of every block."""

    number: int = 0
    of: int = 1

    def start(self, sizes: Any) -> Any:
        return sizes * self.number // self.of

    def size(self, sizes: Any) -> Any:
        return sizes * (self.number + 1) // self.of - self.start(sizes)


def turns(order: str, bands: int, epoch: int) -> list[Turn]:
    """In shuffled order, the first two epochs go through the blocks 16 times, taking a slice of each.

    Without biases, the factors first learn the mean rating. Trained one whole block at a time, each pair of bands
    would learn it along a different direction, which later epochs do not fully undo.
    """
    count = 16 if order == "shuffled" and bands > 1 and epoch < 2 else 1
    return [Turn(number, count) for number in range(count)]


class Task(NamedTuple):
    cell: Cell
    rows: slice  # of the block
    start: int  # ratings before it in the epoch


def rotation(users: list[int], items: list[int], random: np.random.Generator) -> list[list[Cell]]:
    """Rounds that cover every pair of these bands. Cells of one round share no band."""
    size = max(len(users), len(items))
    order = random.permutation(size)
    rounds = [[(a, (a + shift) % size) for a in order] for shift in random.permutation(size)]
    return [[(users[a], items[b]) for a, b in cells if a < len(users) and b < len(items)] for cells in rounds]


def plan_tasks(rounds: list[list[Cell]], sizes: np.ndarray, longest: int, random: np.random.Generator) -> list[Task]:
    """Cut blocks into tasks of at most `longest` ratings. Neighbouring tasks come from different blocks."""
    tasks, start = [], 0
    for cells in rounds:
        pieces = [cut(int(sizes[cell]), longest) for cell in cells]
        pieces = [[own[n] for n in random.permutation(len(own))] if len(own) > 1 else own for own in pieces]
        for turn in zip_longest(*pieces):
            for cell, rows in zip(cells, turn, strict=True):
                if rows:
                    tasks.append(Task(cell, rows, start))
                    start += rows.stop - rows.start
    return tasks


def predecessors(tasks: list[Task]) -> list[list[int]]:
    """For each task, the latest earlier ones on its bands. Waiting for them gives the result of a single thread."""
    latest: dict[Cell, int] = {}
    after = []
    for n, task in enumerate(tasks):
        bands = list(enumerate(task.cell))
        after.append([latest[band] for band in bands if band in latest])
        latest.update(dict.fromkeys(bands, n))
    return after
