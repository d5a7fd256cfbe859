"""Training in plain NumPy, one rating at a time. Every kernel is tested against this."""

import numpy as np

from mfrec.backends.base import BIAS_STEP, ROW, Rows
from mfrec.config import AUDIENCE_FACTORS


def squared(rating, prediction):
    return (rating - prediction) ** 2 / 2, rating - prediction


def update(p, q, error, lr_p, lr_q, reg_p, reg_q):
    return (1 - min(lr_p * reg_p, 1)) * p + lr_p * error * q, (1 - min(lr_q * reg_q, 1)) * q + lr_q * error * p


class Reference:
    """Tables in float64. A row that is not in fp32 is rounded to the nearest fp16 whenever it is stored."""

    def __init__(self, state, job, terms=squared):
        self.job, self.terms, self.weights = job, terms, {}
        if job.weighted:
            given = job.ratings.columns
            self.weights = dict(
                zip(zip(given.user, given.item, strict=True), given.weight / given.weight.mean(), strict=True)
            )
        self.factors = [rows.factors.astype(np.float64) for rows in state]
        self.state = [np.rec.fromarrays([getattr(rows, name) for name in ROW.names], ROW) for rows in state]
        self.in_fp32 = [rows.in_fp32.copy() for rows in state]
        self.exact = all(in_fp32.all() for in_fp32 in self.in_fp32)

    def promote(self, in_fp32):
        for side in (0, 1):
            self.in_fp32[side] |= in_fp32[side][self.job.groups[side]]

    def _store(self, side, row):
        if not self.in_fp32[side][row]:
            self.factors[side][row] = self.factors[side][row].astype(np.float16)

    def run(self, visits, epoch, limit=np.inf):
        """`visits` gives (user, item, rating, sampled, whether the user's row is stored after it)."""
        config, scale = self.job.config, self.job.scale
        gradients = [np.zeros((groups, config.factors + 1)) for groups in self.job.group_counts]
        loss, frozen = 0.0, AUDIENCE_FACTORS * config.audience_factors
        for u, i, rating, sampled, stored in visits:
            p, q = self.factors[0][u].copy(), self.factors[1][i].copy()
            rows = self.state[0][u], self.state[1][i]
            term, error = self.terms((rating - scale.mean) / scale.unit, rows[0]["bias"] + rows[1]["bias"] + p @ q)
            loss += self.weights.get((u, i), 1) * term
            error = np.clip(self.weights.get((u, i), 1) * error, -limit, limit)
            steps = [epoch.lr / np.sqrt(1 + epoch.decay * float(row["updates_per_epoch"])) for row in rows]
            for side, index, own, other in ((0, u, p, q), (1, i, q, p)):
                row, gradient = rows[side], error * other - rows[side]["reg"] * own
                gradient[: frozen * side] = 0
                gradients[side][self.job.groups[side][index]] += sampled * np.append(gradient, gradient @ gradient)
                decay = min(steps[side] * row["reg"], 1) * (row["prior"] - row["bias"])
                row["bias"] += config.biases * BIAS_STEP * (steps[side] * error + decay)
            self.factors[0][u], self.factors[1][i] = update(p, q, error, *steps, rows[0]["reg"], rows[1]["reg"])
            for row, step in zip((self.factors[0][u], self.factors[1][i]), steps, strict=True):
                row[:] = np.sign(row) * np.maximum(np.abs(row) - step * config.l1, 0)
                row[:] = row.clip(min=0) if config.nonnegative else row
            self.factors[1][i, :frozen] = q[:frozen]
            self._store(1, i)
            if stored:
                self._store(0, u)
        return loss, gradients

    def check(self, state: tuple[Rows, Rows], steps=1):
        """fp16 rows may be off by a few roundings that fell the other way."""
        for side, rows in enumerate(state):
            np.testing.assert_array_equal(rows.in_fp32, self.in_fp32[side])
            tolerance = {"atol": 3e-6, "rtol": 1e-5} if self.exact else {"atol": 3e-4 * steps, "rtol": 1e-3 * steps}
            np.testing.assert_allclose(rows.factors, self.factors[side], **tolerance)
            np.testing.assert_allclose(rows.bias, self.state[side]["bias"], **tolerance)
