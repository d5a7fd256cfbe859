"""How far to trust a learnt blend over the plain score of factors and popularity.

The blend minimises a loss on one slice, which is not the same as listing better in the future. So it is mixed with the
plain score, and its share is gain^2 / (gain^2 + noise^2), for its gain in NDCG on the slice.
That is the slice which it was fitted to, so with few users the gain is somewhat flattered.
"""

import numpy as np

from mfrec.fitting.choices import Choices, fit_weights
from mfrec.model.evaluation.ranking import discounts

FEWEST_USERS = 10  # by whom a slice can judge
LEAST_SHARE = 0.1  # which still breaks the plain score's near ties
BETWEEN_WINDOWS = 0.1  # how far a gain moves from one window of time to the next, as on slices of training files
DISCOUNTS = discounts(10)


def _ndcg(parts: list[Choices], weights: np.ndarray) -> np.ndarray:
    """Of each user, among their candidates."""

    def of(part: Choices) -> np.ndarray:
        best = np.argsort(-np.where(np.isfinite(part.shifts), part.scores(weights), -np.inf), 1)[:, : len(DISCOUNTS)]
        return np.take_along_axis(part.targets, best, 1) @ DISCOUNTS

    return np.concatenate([*map(of, parts)])


def _share(blend: np.ndarray, plain: np.ndarray, parts: list[Choices], by_time: bool) -> float:
    ours, theirs = _ndcg(parts, blend), _ndcg(parts, plain)
    gain = max(float((ours - theirs).mean()), 0)
    noise = (ours - theirs).var() / len(ours) + (by_time * BETWEEN_WINDOWS * theirs.mean()) ** 2
    return max(gain**2 / (gain**2 + noise + 1e-30), LEAST_SHARE)


def trusted(blend: np.ndarray, plain: np.ndarray, slices: dict[str, list[Choices]]) -> np.ndarray:
    """`plain` has the weights of the plain score, in any scale. `slices` has the choices of known users, by split.

    Of two slices, the one that trusts the blend less decides.
    """
    slices = {split: parts for split, parts in slices.items() if sum(len(part.gates) for part in parts) >= FEWEST_USERS}
    if not slices:
        return blend
    share, split = min((_share(blend, plain, parts, split == "time"), split) for split, parts in slices.items())
    parts = slices[split]
    alone = [part._replace(columns=part.scores(plain)[:, :, None], gates=part.gates[:, :1]) for part in parts]
    one = np.ones((1, 1))
    return share * blend + (1 - share) * max(fit_weights(alone, one, one, one, 1)[0, 0], 1) * plain
