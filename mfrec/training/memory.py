"""Refusing a job that cannot fit, before anything large is allocated."""

from dataclasses import replace

from mfrec.backends.base import padded
from mfrec.backends.support import could_take_fp16
from mfrec.config import Config
from mfrec.data.hold.store import Store
from mfrec.runtime.host import BASE_BYTES, check_memory, memory_limit

_PER_ROW = 120  # bytes of ids, counts, bands and state


def estimate(ratings: int, rows: int, config: Config) -> float:
    """Peak bytes for `ratings` in memory. Tables exist twice while they are loaded into a backend or read back."""
    per_factor = (2 if config.precision == "fp16" else 4) + 4 * config.step_rule.moments
    on_cluster = config.address and config.objective.predicts_ratings
    copies = 0 if on_cluster else 2 + bool(config.patience)
    per_rating = 12 + 12 + 4 * config.keep_seen  # COO, blocks, seen items
    per_rating += 60 * (config.goal == "lists")  # times and confidences, the events by item too, and sorting by time
    per_rating += 70 * (config.solver == "gibbs")  # each side's lists, with their residuals
    per_rating += 180 * config.timed  # a cell and a covariate in each term of the timeline
    return BASE_BYTES + rows * (copies * per_factor * padded(config.factors) + _PER_ROW) + ratings * per_rating


def check_fits(store: Store, config: Config) -> None:
    streams = config.on_ratings_as_given
    ratings, rows, limit = 0 if store.on_disk and streams else len(store), sum(map(len, store.ids)), memory_limit()
    if (size := estimate(ratings, rows, config)) <= limit:
        return
    fewer = (
        k
        for k in range(padded(config.factors) - 16, 0, -16)
        if estimate(ratings, rows, replace(config, factors=k)) <= limit
    )
    remedies = [f"--factors {k}" for k in [next(fewer, 0)] if k]
    if estimate(ratings, rows, replace(config, precision="fp16")) <= limit and could_take_fp16(config):
        remedies.append("--precision fp16")
    if estimate(0, rows, config) <= limit and streams:
        remedies.append("the ratings on disk ('mfrec prepare')")
    others = ["--precision fp16"] * could_take_fp16(config) + ["'mfrec prepare'"] * (streams and not store.on_disk)
    together = f"Try fewer --factors together with {' and '.join(others) or 'fewer ratings'}."
    check_memory(size, f"It would fit with {', or with '.join(remedies)}." if remedies else together)
