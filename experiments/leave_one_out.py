"""Would the defaults have served a data set that had no say in them?

    python experiments/leave_one_out.py FOLDER

Each candidate in a grid is scored on a tenth of each training file; the test files stay unread. For each set in turn,
the candidate that is best on all the others is compared with the shipped default and with that set's own best.
"""

import itertools
import sys

import numpy as np
from evaluate import run, splits

import mfrec

GRID = {
    "lr": (0.06, 0.08, 0.105),
    "reg": (0.015, 0.022, 0.03),
    "reg_count": (1.8, 2.8, 4.2),
    "audience_factors": (True, False),
}


def main(folder):
    candidates = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    sets = {name: mfrec.read_ratings(train).split(0.1) for name, train, _ in splits(folder)}
    errors = np.array([[run(*split, **own)["rmse"] for own in [{}, *candidates]] for split in sets.values()])
    losses = errors[:, 1:] / errors[:, :1] - 1
    print("| Left out | Best on the others | Its RMSE against the default's | The set's own best |\n|---|---|---|---|")
    for n, name in enumerate(sets):
        best = np.delete(losses, n, 0).mean(0).argmin()
        settings = ", ".join(f"{key} {value}" for key, value in candidates[best].items())
        print(f"| {name} | {settings} | {losses[n, best]:+.2%} | {losses[n].min():+.2%} |")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
