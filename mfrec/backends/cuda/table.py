"""One side's rows on the device: an fp32 table, an fp16 table, and where each row lives."""

import numpy as np
import torch

from mfrec.backends.base import ROW, Epoch, Rows
from mfrec.backends.cuda.kernel import COLUMNS

_STORED = ("bias", "prior", "reg", "pace")


def allocate(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros((rows, width), dtype=dtype, device=device)


class Table:
    def __init__(self, rows: Rows, groups: np.ndarray, width: int, device: torch.device) -> None:
        self.factors, self.width, self.device = rows.factors.shape[1], width, device
        self.groups = torch.tensor(groups, device=device)
        self.state = allocate(len(groups), len(COLUMNS), torch.float32, device)
        for name in _STORED:
            self.column(name)[:] = torch.tensor(rows.state[name].copy(), device=device)
        self._store(torch.tensor(rows.factors, device=device), torch.tensor(rows.wide, device=device))

    def _store(self, values: torch.Tensor, wide: torch.Tensor) -> None:
        self.is_wide = wide
        self.places = torch.where(wide, 2 * wide.cumsum(0) - 1, 2 * (~wide).cumsum(0) - 2).int()
        self.wide_rows = int(wide.sum())
        # An empty tensor has no address to give to a kernel.
        self.wide = allocate(max(self.wide_rows, 1), self.width, torch.float32, self.device)
        self.half = allocate(max(len(wide) - self.wide_rows, 1), self.width, torch.float16, self.device)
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

    def _all(self) -> torch.Tensor:
        return self.gather(torch.arange(len(self.is_wide), device=self.device))

    def set_steps(self, epoch: Epoch, bias_step: float, crowding: torch.Tensor | None) -> None:
        """`crowding` is the mean number of other updates in flight on each row. One of them survives, so the row's
        step grows to make up for the rest, though never past that of a row without ratings."""
        lr = epoch.lr / (1 + epoch.age * self.column("pace")).sqrt()
        if crowding is not None:
            lr = (lr * crowding / -torch.expm1(-crowding)).clamp(max=epoch.lr)
        loss = (lr * self.column("reg")).clamp(max=1)
        self.column("lr")[:], self.column("keep")[:], self.column("bias_loss")[:] = lr, 1 - loss, bias_step * loss

    def promote(self, wide_groups: np.ndarray) -> None:
        wide = self.is_wide | torch.tensor(wide_groups, device=self.device)[self.groups]
        if int(wide.sum()) > self.wide_rows:
            self._store(self._all(), wide)

    def export(self, half: bool) -> Rows:
        state = np.zeros(len(self.is_wide), ROW)
        for name in _STORED:
            state[name] = self.column(name).cpu().numpy()
        factors = (self.half[:, : self.factors] if half else self._all()).to("cpu", copy=True).contiguous().numpy()
        return Rows(
            factors, state, self.is_wide.cpu().numpy().copy(), np.empty((len(state), 0, self.factors), np.float32)
        )
