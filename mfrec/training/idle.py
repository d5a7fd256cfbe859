"""Warning of settings that have no effect beside the others."""

import os
from collections.abc import Collection, Iterator, Mapping

from mfrec.config import ONLY_WITH, Config
from mfrec.errors import Message, Setting, warn
from mfrec.methods import method_of
from mfrec.objectives.losses import LOSSES
from mfrec.runtime.yamlfile import read_yaml

_PICK_THE_METHOD = {"goal", "loss", "solver"}


def idle_settings(config: Config) -> Iterator[tuple[str, set[str], Message]]:
    """Each one's name, the settings that make it idle, and a sentence that says so."""
    for (cause, values), names in ONLY_WITH.items():
        if getattr(config, cause) not in values:
            goal = cause == "loss" and LOSSES[values[0]].goal
            needed = [Setting("goal", goal)] if goal else [Setting(cause, value) for value in values]
            for name in names:
                text = Message("{} has an effect only with {}.", Setting(name), Message.joined(" or ", needed))
                yield name, _PICK_THE_METHOD if cause == "loss" else {cause}, text
    if config.standardize and config.objective.predicts_ratings:
        yield "rescale", {"standardize"}, Message("{rescale} has an effect only with {standardize:False}.")
    method, loss = method_of(config), Setting("loss", config.loss)
    for chosen, names in ((method.chosen_by(config), method.ignores), (loss, config.objective.ignores)):
        for name in names:
            yield name, _PICK_THE_METHOD, Message("{} has no effect with {}.", Setting(name), chosen)


def _chosen(settings: Mapping[str, object]) -> Collection[str]:
    """A model's config names every setting, whether or not its user chose it."""
    return () if settings.keys() >= vars(Config()).keys() else [name for name in settings if settings[name] is not None]


def warn_of_idle_settings(given: Mapping[str, object], config: Config) -> None:
    """`given` may name a config file. A setting in that is passed over if overriding another one has made it idle."""
    path, explicit = given.get("config"), _chosen(given)
    stored = _chosen(read_yaml(path)) if isinstance(path, str | os.PathLike) and path else ()
    warnings = {
        name: text
        for name, causes, text in idle_settings(config)
        if name in explicit or (name in stored and not (causes & {*explicit} and causes & {*stored}))
    }
    for text in warnings.values():
        warn(text)
