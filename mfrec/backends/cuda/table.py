"""One side's rows on the device: an fp32 table, an fp16 table, and where each row lives."""

import numpy as np
import torch

from mfrec.backends.base import Epoch, Rows, padded
from mfrec.backends.cuda.arrays import TorchArrays
from mfrec.backends.cuda.kernel import COLUMNS

_STORED = ("bias", "prior", "reg", "pace")


class Table:
    def __init__(self, rows: Rows, groups: torch.Tensor, arrays: TorchArrays) -> None:
        self.factors, self.groups, self.arrays = rows.factors.shape[1], groups, arrays
        self.width = padded(self.factors)
        self.state = arrays.zeros((len(groups), len(COLUMNS)), torch.float32)
        for name in _STORED:
            self.column(name)[:] = arrays.asarray(getattr(rows, name))
        self._store(arrays.asarray(rows.factors), arrays.asarray(rows.wide).clone())

    def _store(self, values: torch.Tensor, wide: torch.Tensor) -> None:
        self.is_wide = wide
        # Twice the row's index in its table, and 1 more if that is the fp32 table.
        self.places = torch.where(wide, 2 * wide.cumsum(0) - 1, 2 * (~wide).cumsum(0) - 2).int()
        self.wide_rows = int(wide.sum())
        # An empty tensor has no address to give to a kernel.
        self.wide = self.arrays.zeros((max(self.wide_rows, 1), self.width), torch.float32)
        self.half = self.arrays.zeros((max(len(wide) - self.wide_rows, 1), self.width), torch.float16)
        self.wide[: self.wide_rows, : self.factors] = values[wide]
        self.half[: len(wide) - self.wide_rows, : self.factors] = values[~wide]

    def column(self, name: str) -> torch.Tensor:
        return self.state[:, COLUMNS.index(name)]

    def pointers(self) -> tuple[torch.Tensor, ...]:
        return self.wide, self.half, self.places, self.state, self.groups

    def size(self) -> int:
        return 2 * self.width * (len(self.is_wide) + self.wide_rows)

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """These rows, in float32."""
        if self.wide_rows in (0, len(self.is_wide)):
            return (self.wide if self.wide_rows else self.half)[rows, : self.factors].float()
        wide, place = self.is_wide[rows], self.places[rows] >> 1
        return torch.where(wide[:, None], self.wide[place * wide], self.half[place * ~wide].float())[:, : self.factors]

    def _all(self, dtype: torch.dtype) -> torch.Tensor:
        values = self.arrays.zeros((len(self.is_wide), self.factors), dtype)
        values[self.is_wide] = self.wide[: self.wide_rows, : self.factors].to(dtype)
        values[~self.is_wide] = self.half[: len(values) - self.wide_rows, : self.factors].to(dtype)
        return values

    def set_steps(self, epoch: Epoch, bias_step: float, boost: torch.Tensor | float) -> None:
        """`boost` multiplies each row's step, though never past that of a row without ratings."""
        lr = (epoch.lr / (1 + epoch.age * self.column("pace")).sqrt() * boost).clamp(max=epoch.lr)
        loss = (lr * self.column("reg")).clamp(max=1)
        self.column("lr")[:], self.column("keep")[:], self.column("bias_loss")[:] = lr, 1 - loss, bias_step * loss

    def promote(self, wide_groups: np.ndarray) -> None:
        wide = self.is_wide | self.arrays.asarray(wide_groups)[self.groups]
        if int(wide.sum()) > self.wide_rows:
            values = self._all(torch.float32)
            del self.wide, self.half  # so that the new tables can take their memory
            self._store(values, wide)

    def export(self, dtype: torch.dtype) -> Rows:
        count = len(self.is_wide)
        return Rows(
            self._all(dtype),
            **{name: self.column(name).clone() for name in _STORED},
            touched=self.arrays.zeros(count, torch.int32),
            wide=self.is_wide.clone(),
            moments=self.arrays.zeros((count, 0, self.factors), torch.float32),
        )
