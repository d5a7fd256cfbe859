"""Weighted ALS under the trainer's loop: an epoch fits all items, and then all users."""

import numpy as np

from mfrec.backends.arrays import Arrays
from mfrec.backends.base import Epoch, Job, Outcome, Rows, State, padded
from mfrec.backends.cpu import als, simd
from mfrec.backends.cpu.tables import aligned
from mfrec.data.hold.coo import in_memory
from mfrec.data.hold.sparse import Sparse
from mfrec.runtime.threads import parallel

STEPS = 2  # of conjugate gradients on each row in each epoch


class AlsSolver:
    name = "cpu"

    def __init__(self, job: Job) -> None:
        coo, threads = in_memory(job.ratings), job.config.threads
        self.job, self.arrays = job, Arrays(threads)
        self.device = f"{threads} thread(s), {simd.instruction_set()}"
        rows = coo.user, coo.item

        def by_row(side: int) -> Sparse:
            return Sparse.from_pairs(rows[side], rows[1 - side], np.asarray(job.confidences), job.counts[side])

        self._events = parallel(by_row, (0, 1), threads)
        self._tables: list[np.ndarray] = []

    def load(self, state: State) -> None:
        width, self._tables = padded(self.job.config.factors), []
        for rows in state:
            table = aligned(len(rows.factors) * width, np.float32).reshape(-1, width)
            table[:, : rows.factors.shape[1]], table[:, rows.factors.shape[1] :] = rows.factors, 0
            self._tables.append(table)
        self._rest = [rows._replace(factors=None) for rows in state]  # which no epoch changes

    def export(self) -> State:
        factors = self.job.config.factors
        users, items = (
            Rows(table[:, :factors].copy(), *(array.copy() for array in rows[1:]))
            for rows, table in zip(self._rest, self._tables, strict=True)
        )
        return users, items

    def run_epoch(self, epoch: Epoch) -> Outcome:
        """Afterwards the tables are in the items' eigenbasis. The loss is from before the users are fitted."""
        config, loss = self.job.config, 0.0
        for side in (1, 0):
            own, other = self._tables[side], self._tables[1 - side]
            spectrum, rotation = als.eigenbasis(other, config.factors, config.threads)
            for table in self._tables:
                als.rotate(table, rotation, config.threads)
            penalties = self._rest[side].reg * self.job.counts[side].clip(min=1).astype(np.float32)
            loss = als.solve_rows(own, other, spectrum, self._events[side], penalties, STEPS, config.threads)
        return Outcome(loss)

    def factor_bytes(self) -> int:
        return sum(table.nbytes for table in self._tables)

    def close(self) -> None:
        self._tables, self._events, self._rest = [], [], []
