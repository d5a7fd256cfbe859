"""The two rules that keep races from costing accuracy.

The kernel's stores are plain, so of the updates that meet on one row only the last survives. The rules were chosen in
a simulation of that, which tests/backends/test_races.py keeps. Softmax adds atomically, and so takes only the first.
"""

import torch

LEAST_TURNS = 6000  # ratings that each program takes, one after another, in a launch


def ratings_in_flight(ratings: int, items: int, most: int) -> int:
    """The number of programs to launch, each of which has one rating in flight.

    However many programs run, about one update of a row survives each turn. So a small set gets few programs, which
    leaves it enough turns, and so does a set with few items, on which the programs would keep meeting.
    """
    return max(1, min(most, ratings // LEAST_TURNS, items // 2))


def step_boost(shares: torch.Tensor, in_flight: int) -> torch.Tensor:
    """The factor on each item's step that makes up for its lost updates, given its share of the ratings.

    The number of other updates in flight on an item is about Poisson, with a mean that is called the crowding here.
    An update then survives with the chance (1 - exp(-crowding)) / crowding.
    """
    crowding = shares * (in_flight - 1) + 1e-9
    return crowding / -torch.expm1(-crowding)
