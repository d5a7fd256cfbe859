"""Before a run, these checks warn of settings that have no effect, and refuse a job too large for the memory."""

import functools
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, replace

from mfrec.backends.base import bytes_per_factor, padded
from mfrec.backends.support import could_take_fp16
from mfrec.blend.blend import table_bytes
from mfrec.config import FEATURE_SETTINGS, ONLY_WITH, Config, PolicyName
from mfrec.data.store import Store
from mfrec.errors import Message, Setting, warn
from mfrec.methods import METHODS, method_of
from mfrec.methods.method import Method
from mfrec.objectives.losses import LOSSES
from mfrec.runtime.host import ALWAYS_THERE, BASE_BYTES, check_memory, memory_limit
from mfrec.runtime.yamlfile import read_yaml

_PICK_THE_METHOD = {"goal", "loss", "solver"}
_PER_ROW = 120  # bytes of ids, counts, bands and state


@functools.cache
def _not_taken_by(method: Method) -> list[str]:
    """Return the settings that only other methods take, except those that are refused or that ONLY_WITH explains."""
    taken = {*(setting.name for setting in fields(method.settings)), *method.needs}
    taken.update(*ONLY_WITH.values())
    return [
        setting.name for other in METHODS.values() for setting in fields(other.settings) if setting.name not in taken
    ]


def idle_settings(config: Config, among: Collection[str]) -> Iterator[tuple[str, set[str], Message]]:
    """Yield those of these settings that have no effect: the name, the settings that cause that, and a sentence."""
    for (cause, values), only in ONLY_WITH.items():
        value, names = getattr(config, cause), [name for name in only if name in among]
        if names and ("mascot" if isinstance(value, PolicyName) else value) not in values:
            goal = cause == "loss" and LOSSES[values[0]].goal
            needed = [Setting("goal", goal)] if goal else [Setting(cause, each) for each in values]
            for name in names:
                text = Message("{} has an effect only with {}.", Setting(name), Message.joined(" or ", needed))
                yield name, _PICK_THE_METHOD if cause == "loss" else {cause}, text
    if "rescale" in among and config.standardize and config.objective.predicts_ratings:
        yield "rescale", {"standardize"}, Message("{rescale} has an effect only with {standardize:False}.")
    method, loss = method_of(config), Setting("loss", config.loss)
    unused = [(method.chosen_by(config), _not_taken_by(method)), (loss, config.objective.ignores)]
    unused += method.idle_with(config, has_features=any(name in among for name in FEATURE_SETTINGS))
    for chosen, idle in unused:
        for name in filter(among.__contains__, idle):
            yield name, _PICK_THE_METHOD, Message("{} has no effect with {}.", Setting(name), chosen)


def _chosen(settings: Mapping[str, object]) -> Collection[str]:
    """Return the names of the settings that the user chose.

    A model's config names every setting, and counts as none.
    """
    return () if settings.keys() >= vars(Config()).keys() else [name for name in settings if settings[name] is not None]


def warn_of_idle_settings(given: Mapping[str, object], config: Config) -> None:
    """Warn of each setting in `given`, or in the config file that it names, that has no effect.

    A setting in the file gets no warning if it lost its effect because the user overrode another one there.
    """
    path, explicit = given.get("config"), _chosen(given)
    stored = _chosen(read_yaml(path)) if isinstance(path, str | os.PathLike) and path else ()
    warnings = {
        name: text
        for name, causes, text in idle_settings(config, {*explicit, *stored})
        if name in explicit or (name in stored and not (causes & {*explicit} and causes & {*stored}))
    }
    for text in warnings.values():
        warn(text)


def estimate(ratings: int, rows: int, config: Config, items: int = 0) -> float:
    """Estimate a run's peak bytes, with this many ratings in memory. Tables not trained in place count twice."""
    per_factor = bytes_per_factor(config) + 4 * config.step_rule.moments
    on_cluster = config.address and config.objective.predicts_ratings
    copies = 0 if on_cluster else 2 - method_of(config).holds_one_copy(config) + bool(config.patience)
    per_rating = 12 + 12 + 8 * config.keep_seen  # COO, blocks, kept events
    per_rating += method_of(config).bytes_per_rating
    per_rating += 180 * config.timed  # a cell and a covariate in each term of the timeline
    return (
        BASE_BYTES
        + table_bytes(ratings, items) * bool(method_of(config).resolved(config).blend)
        + rows * (copies * per_factor * padded(config.factors) + _PER_ROW)
        + ratings * per_rating
    )


def check_fits(store: Store, config: Config) -> None:
    """Raise InputError if the run would not fit in memory, and name the changes that would make it fit."""
    method = method_of(config)
    streams, items = method.streams(config), len(store.ids[1])
    ratings, rows = 0 if store.on_disk and streams else len(store), sum(map(len, store.ids))
    if "time" in store.optional and config.objective.predicts_ratings and not config.timed:
        ratings += ratings // 2  # the times that the model keeps take half as much again
    size = estimate(ratings, rows, config, items)
    if size <= BASE_BYTES + ALWAYS_THERE or size <= (limit := memory_limit()):
        return
    halves, narrower = could_take_fp16(config, method.conflict), range(padded(config.factors) - 16, 0, -16)
    fitting = [k for k in narrower if estimate(ratings, rows, replace(config, factors=k), items) <= limit]
    fp16, remedies = Setting("precision", "fp16"), list[object](Setting("factors", k) for k in fitting[:1])
    if halves and estimate(ratings, rows, replace(config, precision="fp16"), items) <= limit:
        remedies.append(fp16)
    if streams and estimate(0, rows, config) <= limit:
        remedies.append("the ratings on disk ('mfrec prepare')")
    others = [*[fp16] * halves, *["'mfrec prepare'"] * (streams and not store.on_disk)] or ["fewer ratings"]
    together = Message("Try fewer {factors} together with {}.", Message.joined(" and ", others))
    alone = Message("It would fit with {}.", Message.joined(", or with ", remedies))
    check_memory(size, alone if remedies else together)
