"""The regression of rows on their features."""

import numpy as np

from mfrec.model.parts.encoding import SparseMatrix
from mfrec.runtime.host import cpu_count
from mfrec.runtime.threads import cut, parallel

Array = np.ndarray
PENALTIES = 2.0 ** np.arange(-4, 16)  # that are tried
MOST_EXACT = 1600  # features. The exact solution takes their cube in time.
MOST_STEPS, TOLERANCE = 60, 0.01  # of conjugate gradients; the second is relative to the first residual
_PROBES = 12  # random mixtures of the targets, on which the penalty of many features is chosen


class Ridge:
    """Weighted ridge regression on a sparse matrix, which finds its own penalty for any targets."""

    def __init__(self, features: SparseMatrix, weights: Array) -> None:
        self._features, self._weights = features, (weights / weights.mean()).astype(np.float32)
        self._weighted = features.T.multiply(self._weights).tocsr()
        self._mean = np.asarray(self._weighted.sum(1, np.float64)).ravel() / len(weights)

    def _slopes(self, products: Array, targets: Array, mean: Array) -> Array:
        """`products` are those of the centred features with the targets."""
        raise NotImplementedError

    def fit(self, targets: Array) -> Array:
        """[features + 1, targets], with the intercept last. All columns share one penalty."""
        targets, count = targets.astype(np.float32, copy=False), len(targets)
        mean = self._weights @ targets / count
        slopes = self._slopes(self._weighted @ targets - count * np.outer(self._mean, mean), targets, mean)
        return np.vstack([slopes, mean - self._mean @ slopes]).astype(np.float32)

    def fit_rows(self, factors: Array, biases: Array) -> Array:
        """As a Profile has them."""
        return np.hstack([self.fit(factors), self.fit(biases[:, None])])


class ExactRidge(Ridge):
    """By the eigenvectors of the features. Generalised cross-validation sets the penalty."""

    def __init__(self, features: SparseMatrix, weights: Array) -> None:
        super().__init__(features, weights)
        if features.nnz > 0.1 * np.prod(features.shape):  # embeddings, for which a sparse product is slow
            tiles = ((features[rows].toarray().astype(float), self._weights[rows]) for rows in cut(len(weights), 4096))
            gram = sum(tile.T * own @ tile for tile, own in tiles)
        else:
            gram = (self._weighted.astype(np.float64) @ features).toarray()
        values, self._vectors = np.linalg.eigh(gram - len(weights) * np.outer(self._mean, self._mean))
        self._values = values.clip(min=0)
        self._effective = weights.sum() ** 2 / np.square(weights).sum()  # the equal rows that would tell as much

    def _slopes(self, products: Array, targets: Array, mean: Array) -> Array:
        products = self._vectors.T @ products
        total = self._weights @ np.einsum("nk,nk->n", targets, targets) - len(targets) * mean @ mean
        damped = self._values + PENALTIES[:, None]
        left = total - ((damped + PENALTIES[:, None]) / damped**2) @ np.square(products).sum(1)
        free = (1 - (1 + (self._values / damped).sum(1)) / self._effective).clip(min=1e-3)
        return self._vectors @ (products / damped[np.argmin(left / free**2), :, None])


class IterativeRidge(Ridge):
    """By conjugate gradients, for the many features that words give. A fifth of the rows sets the penalty."""

    def __init__(self, features: SparseMatrix, weights: Array, penalty: float | None = None) -> None:
        super().__init__(features, weights)
        squares = np.asarray(self._weighted.multiply(features.T).sum(1))
        self._diagonal = (squares - len(weights) * self._mean[:, None] ** 2).clip(min=0).astype(np.float32)
        self.penalty = penalty

    def _best_penalty(self, targets: Array) -> float:
        random = np.random.default_rng(0)
        held = random.random(len(targets)) < 0.2
        probes = targets @ random.normal(size=(targets.shape[1], _PROBES)) if targets.shape[1] > _PROBES else targets
        if not self._weights[held].any() or not self._weights[~held].any():
            return 1.0
        trial, best = IterativeRidge(self._features[~held], self._weights[~held]), (np.inf, 1.0)
        for trial.penalty in PENALTIES[13::-1].tolist():  # from a high one down, until the error has clearly risen
            found = trial.fit(probes[~held])
            errors = self._features[held] @ found[:-1] + found[-1] - probes[held]
            best = min(best, (float(self._weights[held] @ np.square(errors).sum(1)), trial.penalty))
            if trial.penalty < best[1] / 2:
                break
        return best[1]

    def _slopes(self, products: Array, targets: Array, mean: Array) -> Array:
        if not products.any():
            return products
        penalty = np.float32(self.penalty or self._best_penalty(targets))
        parts = [np.ascontiguousarray(products[:, part], np.float32) for part in cut(products.shape[1], 32)]
        return np.hstack(parallel(lambda part: self._solve(part, penalty), parts, cpu_count()))

    def _solve(self, residuals: Array, penalty: np.float32) -> Array:
        """Each column has its own steps."""
        mean, scales = self._mean.astype(np.float32), 1 / (self._diagonal + penalty)
        slopes, directions, tiny = np.zeros_like(residuals), residuals * scales, np.float32(1e-30)
        sizes = first = np.einsum("nk,nk->k", residuals, directions)
        for _ in range(MOST_STEPS):
            images = self._weighted @ (self._features @ directions) + penalty * directions
            images -= np.outer(len(self._weights) * mean, np.einsum("n,nk->k", mean, directions))
            steps = sizes / np.maximum(np.einsum("nk,nk->k", directions, images), tiny)
            slopes += steps * directions
            residuals -= steps * images
            scaled = residuals * scales
            previous, sizes = sizes, np.einsum("nk,nk->k", residuals, scaled)
            if sizes.sum() < TOLERANCE**2 * first.sum():
                break
            directions = scaled + sizes / np.maximum(previous, tiny) * directions
        return slopes


def ridge_for(features: SparseMatrix, weights: Array) -> Ridge:
    return (ExactRidge if features.shape[1] <= MOST_EXACT else IterativeRidge)(features, weights)
