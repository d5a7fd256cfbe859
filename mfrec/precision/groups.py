"""Groups of rows with like rating counts."""

import numpy as np


def group_by_count(counts: np.ndarray, groups: int) -> np.ndarray:
    """Each row's group, from the fewest ratings up.

    A group closes once it holds ceil(rows / groups) rows, and equal counts are never split, so there may be fewer
    groups than asked for. Rows without ratings are not counted, and join group 0.
    """
    values, sizes = np.unique(counts[counts > 0], return_counts=True)
    enough = -(-int(sizes.sum()) // groups)
    group_of_value = np.empty(len(values), np.int32)
    group = held = 0
    for n, size in enumerate(sizes.tolist()):
        group_of_value[n] = group
        held += size
        if held >= enough:
            group, held = group + 1, 0
    return group_of_value[np.searchsorted(values, counts)]
