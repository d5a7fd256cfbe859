"""The race: the time from arrays in memory to a model within 0.5% of the lowest test error of any peer.

Each peer runs the settings that peer_search found for it. mfrec runs --quick, with several numbers of epochs, and
without factors. An entrant's time is that of its quickest settings that reach the level.
"""

import math
import statistics
import time
from functools import partial

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

import mfrec
from benchmarks import peer_search, tasks
from benchmarks.common import THREADS, table

ROUNDS = 21  # for the entries that can decide the race
CURVE_ROUNDS, CURVE_SECONDS = 3, 1.5  # the others run this often, or until they have taken this long
QUICK, DEFAULT, SAMPLING = "`--quick`", "no flags", "`--solver gibbs --quick`"
OURS = {
    QUICK: {"quick": True},
    **{f"`--quick --epochs {epochs}`": {"quick": True, "epochs": epochs} for epochs in (1, 2, 3, 4, 5, 6, 8)},
    **{f"`--quick --factors 0 --epochs {n}`": {"quick": True, "factors": 0, "epochs": n} for n in (1, 2, 3, 4)},
    DEFAULT: {},  # these two show how far mfrec goes, and do not race
    SAMPLING: {"quick": True, "solver": "gibbs"},
}
COLORS = {"mfrec": "#d55e00", "LIBMF": "#0072b2", "cornac": "#009e73", "cmfrec": "#cc79a7", "Surprise": "#777777"}


class Entry:
    """An entrant with one choice of settings. Its figures are the medians of its runs so far."""

    def __init__(self, entrant, label, fit):
        self.entrant, self.label, self.fit, self.runs = entrant, label, fit, []

    @property
    def seconds(self):
        return statistics.median(seconds for seconds, _ in self.runs)

    @property
    def error(self):
        return statistics.median(error for _, error in self.runs)


def fit_mfrec(task, settings, seeds):
    ratings = mfrec.Ratings.from_arrays(*task.train)
    model = mfrec.train(ratings, loss=task.loss, threads=THREADS, backend="cpu", seed=next(seeds), **settings)
    if not tasks.LOSSES[task.loss].likes:
        return model.predict

    def log_odds(user, item):
        chances = model.predict(user, item).astype(np.float64)
        return np.log(chances / (1 - chances))

    return log_odds


class Race:
    def __init__(self, name, task):
        self.name, self.task = name, task
        self.ours = {
            label: Entry("mfrec", label, partial(fit_mfrec, task, settings, iter(range(ROUNDS + 1))))
            for label, settings in OURS.items()
            if label != SAMPLING or task.loss == "squared"  # sampling has no other loss
        }
        self.theirs = [
            Entry(peer, f"{own.factors} factors, {own.epochs} epochs", partial(peer_search.fit, peer, task, own))
            for peer, settings in peer_search.settings_for(name).items()
            for own in settings
        ]
        self.racing = [entry for label, entry in self.ours.items() if label not in (DEFAULT, SAMPLING)]

    def run(self):
        """The entries take turns, forth and back, so that a slow spell of the machine hits all of them."""
        for entry in self.ours.values():
            entry.fit()  # this loads the kernels
        entries = [*self.theirs, *self.ours.values()]
        for number in range(ROUNDS):
            due = [entry for entry in entries if not number or self._needs_a_run(entry)]
            for entry in due[:: -1 if number % 2 else 1]:
                time.sleep(0.02)  # OpenMP's idle threads spin for a while, and would slow the next entry down
                entry.runs.append(self.task.trial(entry.fit))
        return self

    def _needs_a_run(self, entry):
        winner = self.quickest(self.racing if entry.entrant == "mfrec" else self.theirs)
        if winner and entry.error <= 1.003 * self.level and entry.seconds <= 1.5 * winner.seconds:
            return True
        in_the_table = entry in (self.best_peer, *map(self.ours.get, (QUICK, DEFAULT, SAMPLING)))
        return len(entry.runs) < CURVE_ROUNDS and (in_the_table or entry.seconds * len(entry.runs) < CURVE_SECONDS)

    @property
    def best_peer(self):
        return min(self.theirs, key=lambda entry: entry.error)

    @property
    def level(self):
        return peer_search.MARGIN * self.best_peer.error

    def quickest(self, entries):
        """Of those that reach the level; None if none does."""
        level = self.level
        return min((entry for entry in entries if entry.error <= level), key=lambda entry: entry.seconds, default=None)

    @property
    def sooner(self):
        ours = self.quickest(self.racing)
        return self.quickest(self.theirs).seconds / ours.seconds if ours else math.nan

    def against_best_peer(self, label):
        return self.ours[label].error / self.best_peer.error - 1


def milliseconds(entry):
    return f"{1000 * entry.seconds:,.{int(entry.seconds < 0.1)}f} ms" if entry else "never"


def _headline(races):
    def times(ratio):
        return f"**{ratio:.2f}×**"

    rows = []
    for race in races:
        peer, further = (
            race.quickest(race.theirs),
            [f"{race.against_best_peer(own):+.1%}" for own in (QUICK, DEFAULT, SAMPLING)],
        )
        cells = f"{peer.entrant}, {milliseconds(peer)}", milliseconds(race.quickest(race.racing)), times(race.sooner)
        rows.append([race.name, f"{len(race.task.train[0]):,}", *cells, *further])
    means = [
        f"{statistics.fmean(race.against_best_peer(own) for race in races):+.1%}" for own in (QUICK, DEFAULT, SAMPLING)
    ]
    rows.append(["Mean", "", "", "", times(math.exp(np.log([race.sooner for race in races]).mean())), *means])
    further = "RMSE of `--quick` against the best peer's", "Of the default", "Of `--solver gibbs --quick`"
    return table(["Real data", "Ratings", "Quickest peer", "mfrec", "Sooner", *further], rows)


def _entrants(races):
    def cell(race, entries):
        if found := race.quickest(entries):
            return f"{milliseconds(found)}: {found.label}"
        return f"never; {min(entry.error for entry in entries):.4f} at best"

    names, rows = list(COLORS)[1:], []
    for race in races:
        best, groups = race.best_peer, [[entry for entry in race.theirs if entry.entrant == name] for name in names]
        cells = [cell(race, entries) for entries in (race.racing, *groups)]
        rows.append([race.name, f"{best.error:.4f}, {best.entrant}", f"{race.level:.4f}", *cells])
    return table(["Real data", "Best RMSE of a peer", "Level", *COLORS], rows)


def _front(entries):
    """The entries that no quicker one beats."""
    front = []
    for entry in sorted(entries, key=lambda entry: entry.seconds):
        if not front or entry.error < front[-1].error:
            front.append(entry)
    return front


def _draw(races):
    figure = Figure((10, 0.4 + 2.9 * -(-len(races) // 3)), layout="constrained")
    for number, race in enumerate(races, 1):
        axes, default = figure.add_subplot(-(-len(races) // 3), 3, number, xscale="log"), race.ours[DEFAULT]
        for name, color in COLORS.items():
            front = _front(entry for entry in race.racing + race.theirs if entry.entrant == name)
            points = [entry.seconds for entry in front], [entry.error for entry in front]
            axes.plot(*points, ".-", color=color, label="mfrec --quick" if name == "mfrec" else name)
        axes.plot(default.seconds, default.error, "*", color=COLORS["mfrec"], markersize=9, label="mfrec's default")
        sampling = race.ours[SAMPLING]
        axes.plot(sampling.seconds, sampling.error, "D", color=COLORS["mfrec"], label="mfrec --solver gibbs --quick")
        axes.axhline(race.level, color="black", linestyle=":", linewidth=1, label="0.5% above the best peer")
        axes.set(title=race.name, xlabel="seconds", ylabel="test RMSE" * (number % 3 == 1))
        axes.set_ylim(0.995 * min(default.error, sampling.error, race.best_peer.error), 1.05 * race.level)
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=ticker.NullFormatter())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def run(folder):
    races = [Race(name, tasks.for_race(*files)).run() for name, *files in tasks.rating_sets(folder)]
    yield "headline", _headline(races)
    yield "entrants", _entrants(races)
    yield "race.svg", _draw(races)
