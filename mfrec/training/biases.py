"""The biases that training starts from, and the priors that they decay toward."""

import numpy as np

from mfrec.backends.base import Backend, Job, State

BIAS_DAMPING = 4  # a row's prior weighs as much as this many ratings


def _trend(counts: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Each row's mean as its count alone predicts it, by a parabola in the logarithm: hits are better liked."""
    level = (4 * np.log(np.maximum(counts, 1), dtype=np.float32)).astype(np.intp)
    trust = 1 / (counts + BIAS_DAMPING)
    weights, totals = np.bincount(level, counts * trust), np.bincount(level, sums * trust)
    logs = np.arange(len(weights)) / 4
    powers = np.vander(logs - np.average(logs, weights=weights), 3) / (4, 1, 1)
    fit = np.linalg.solve((powers.T * weights) @ powers + np.eye(3), powers.T @ totals)
    # A row with one rating gets no credit in advance, or a lucky one could reach the top of every list.
    return np.minimum(powers @ fit, (powers @ fit) * (1 - np.exp(-logs)))[level] * (counts > 0)


def initial_biases(
    backend: Backend, job: Job, state: State, passes: int, free: tuple[np.ndarray, np.ndarray] | None = None
) -> None:
    """Alternate between items and users, each fitted to what the other leaves. With `free`, only those rows change."""
    for side in (1, 0) * passes:
        rows, counts = state[side].state, job.counts[side]
        sums = backend.sums(side, -state[1 - side].state["bias"][:, None], 1.0)[:, 0]
        if free is None:
            rows["prior"] = _trend(counts, sums)
        biases = (sums + BIAS_DAMPING * rows["prior"]) / (counts + BIAS_DAMPING)
        np.copyto(rows["bias"], biases, where=True if free is None else free[side])
