"""This module interprets the models and checkpoints of earlier releases. io/prepared.py does so for its folders."""

import contextlib
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from mfrec.config import Config, PolicyName, Reading, Run, rule_of
from mfrec.data.coo import in_memory
from mfrec.data.outliers import clip_outliers
from mfrec.data.splits import held_out
from mfrec.data.store import Repeats, Store
from mfrec.io.merging import RawEvents, for_goal, merge_repeats, raw_events
from mfrec.io.roles import Need
from mfrec.runtime.layout import Tensors
from mfrec.runtime.tensorfile import Facts, FromNewerRelease
from mfrec.side.features import ENCODING

CHECKPOINT_VERSION = 6


def policy_facts(config: Config) -> Facts:
    """Return the entry that marks `precision` as a user's policy, which would else look like a newer release's."""
    return {"policy": config.precision} if isinstance(config.precision, PolicyName) else {}


def stored_config(values: Mapping[str, Any], facts: Facts | None = None) -> Config:
    """Return a stored config, with defaults for settings that its release lacked. Call it inside `FileFormat.read`."""
    rules = {setting.name: rule_of(setting) for setting in fields(Config)}
    values = {"audience_factors" if name == "implicit" else name: value for name, value in values.items()}
    if values.get("solver") == "sgd":  # earlier files say so of ALS too, so the loss decides
        del values["solver"]
    own = {"precision": PolicyName.of(str(facts["policy"]))} if facts and "policy" in facts else {}
    for name, value in values.items():
        if name not in rules:
            raise FromNewerRelease(f"it has the setting {name!r:.60}")
        if rules[name].choices and isinstance(value, str) and value not in rules[name].choices and name not in own:
            raise FromNewerRelease(f"it has {name} {value!r:.60}")
    return Config.from_dict(values | own)


def trained_config(values: Mapping[str, Any], facts: Facts | None = None) -> Config:
    """Return a stored config that was resolved. A config of lists that does not mention the blend has none."""
    config = stored_config(values, facts)
    return config.filled({"blend": False}) if "blend" in config.objective.settings else config


def experiment_config(values: dict[str, Any]) -> dict[str, Any]:
    """Return the config of an experiment's finished run, with the current names of its settings."""
    return stored_config(values).to_dict() if "implicit" in values else values


def model_tensors(tensors: Tensors) -> Tensors:
    """Pad the popularity to all items. Up to version 4, an update could add items without adding their popularity."""
    if (popularity := tensors.get("item_popularity")) is None or len(popularity) >= len(tensors["item_counts"]):
        return tensors
    return tensors | {"item_popularity": np.pad(popularity, (0, len(tensors["item_counts"]) - len(popularity)))}


def model_facts(facts: Facts) -> Facts:
    """Give a model from before version 9 its schema. It kept only its event weights, with its strength.

    A blend of those versions may have been learnt on two slices. Its updates learn it again on one, cut by time.
    """
    if facts.get("blend") and facts["blend"]["split"] is None:
        facts["blend"]["split"] = "time"
    if "schema" in facts:
        return facts
    schema = {"event_weights": facts.get("strength", {}).pop("event_weights", "")}
    for column in facts.get("user_features", ()):
        column["shared"] = False
    return facts | {"schema": schema}


def with_sweep_settings(chain: Tensors, wanted: Tensors) -> Tensors:
    """Complete a stored Markov chain. Before version 6, an epoch had ten sweeps, and no draw was over-relaxed."""
    if "sweeps" in chain:
        return chain
    last_draws = {name: np.zeros_like(own) for name, own in wanted.items() if name.endswith(("root", "coefficients"))}
    return chain | last_draws | {"sweeps": np.array([10]), "relaxation": np.zeros(1)}


def comparable(fingerprints: dict[str, str]) -> set[str]:
    """Return the names of the checkpoint's fingerprints that can be compared with this release's.

    Releases that used no words encoded the same table of features differently. No state depends on that encoding.
    """
    return {name for name, found in fingerprints.items() if not name.startswith("features") or ENCODING in found}


def as_checkpointed(train: Store, unclipped: Store, fingerprint: str | None) -> Store:
    """Return the training ratings that match a checkpoint, since releases differ in which outliers they clip."""
    if train.fingerprint == fingerprint:
        return train
    return next((found for found in (unclipped, clip_outliers(unclipped)) if found.fingerprint == fingerprint), train)


class EarlierPreparation(NamedTuple):
    """This merges repeats and holds ratings out as an earlier release did, so that a run which began there can resume.

    Before version 5, repeats were merged ahead of the split also for lists, and a split knew nothing of baskets or
    positions. Before version 4, a repeated pair kept its last row and not its newest.
    """

    began: int  # the version of the run's first checkpoint

    @classmethod
    def of(cls, facts: Facts) -> "EarlierPreparation | None":
        """Return what a checkpoint's facts call for, or None if its ratings were prepared as they are now.

        Missing or damaged facts give None too. Loading the checkpoint reports the damage.
        """
        with contextlib.suppress(TypeError, ValueError):
            if facts and (began := int(facts.get("began", 3 if facts.get("ratings") is None else 4))) < 5:
                return cls(began)
        return None

    def merge(self, events: RawEvents, need: Need) -> Store:
        events = events._replace(times_of=None) if self.began < 4 else events
        ratings = for_goal(events, need)
        if ratings.has_repeats:
            kept = raw_events(ratings)
            ratings = merge_repeats(kept._replace(times_of=None) if self.began < 4 else kept, Reading())
        return ratings.with_schema(ratings.schema._replace(repeats=Repeats.CHOSEN))

    @staticmethod
    def split(run: Run, ratings: Store, share: float, seed: int, by: str) -> tuple[Store, Store]:
        if by != "last":
            return ratings.split(share, seed, by)
        if not run.split:
            return ratings.split(share, seed, "time")
        coo = in_memory(ratings)
        ranks = np.argsort(np.argsort(coo.columns.time, kind="stable"))  # no two are equal, so there are no baskets
        held = held_out(replace(coo.columns, time=ranks.astype(float)), coo.summary.counts[0], share, seed, by)
        return coo.select(~held), coo.select(held)
