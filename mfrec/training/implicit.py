"""Fixed item factors from who rated what, whatever the rating was.

People choose what to rate, so items with the same audience are liked alike. That pattern is known with far less
noise than the ratings, most of all for items that have few. Training leaves these factors alone: users learn their
weights for them, and so the model stays a plain dot product.
"""

import numpy as np

from mfrec.backends.base import Backend, Job
from mfrec.config import IMPLICIT
from mfrec.runtime.threads import single_blas

STRENGTH = 0.75  # root mean square of an item's norm, over all ratings
DAMPING = 3  # an item with n ratings is scaled by sqrt(n / (n + DAMPING))


def _orthonormal(basis: np.ndarray) -> np.ndarray:
    """Columns that span the same space. Those beyond its rank are zero."""
    values, vectors = np.linalg.eigh((basis.T @ basis).astype(np.float64))
    scales = np.where(values > 1e-6 * values[-1], np.maximum(values, 1e-300) ** -0.5, 0)
    return basis @ (vectors * scales).astype(np.float32)


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("nk,nk->n", rows, rows))


def implicit_factors(backend: Backend, job: Job, steps: int) -> np.ndarray:
    """[items, IMPLICIT]: the direction of each item's audience among the leading singular vectors of the users.

    The matrix has 1 / (sqrt(user's count) * item's count ** 0.25) for each rating, so that neither heavy users nor
    hits decide it alone. Power iteration needs only the backend's row and column sums.
    """
    counts = job.counts[1].astype(np.float32)
    per_user, per_item = (np.maximum(side, 1, dtype=np.float32)[:, None] ** -0.5 for side in job.counts)
    users = np.random.default_rng([job.config.seed, 5]).random((len(per_user), IMPLICIT), np.float32) - np.float32(0.5)
    with single_blas():
        for _ in range(steps):
            items = backend.sums(1, users * per_user, 0.0)
            items *= per_item
            users = _orthonormal(backend.sums(0, items, 0.0) * per_user)
        items = backend.sums(1, users * per_user, 0.0)
        items *= per_item
        shares, typical = counts / len(job.ratings), _norms(items).max()
        items -= shares @ items
    # The floor keeps rounding error from becoming a direction where all items have the same audience.
    scales = np.sqrt(counts / (counts + DAMPING))
    items *= (scales * (STRENGTH / np.sqrt((shares * scales**2).sum())) / (_norms(items) + 1e-3 * typical))[:, None]
    return items
