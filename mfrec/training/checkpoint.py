"""A checkpoint file holds all that a run needs to resume, on any backend. docs/formats.md describes it."""

from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from mfrec.backends.base import ROW, Rows, State, on_host
from mfrec.config import HARDWARE, Config
from mfrec.errors import InputError, Message
from mfrec.methods import method_of
from mfrec.methods.loop import Loop, Record
from mfrec.precision.packed import Packed, stored_table, table_tensors
from mfrec.runtime import outputs
from mfrec.runtime.files import PathLike
from mfrec.runtime.layout import Tensors
from mfrec.runtime.tensorfile import Facts, FileFormat, expect, facts_of
from mfrec.runtime.tiled import is_finite
from mfrec.storage.migrations import (
    CHECKPOINT_VERSION,
    EarlierPreparation,
    comparable,
    policy_facts,
    stored_config,
    trained_config,
    with_sweep_settings,
)
from mfrec.training.split import Split

CHECKPOINT = FileFormat("checkpoint", CHECKPOINT_VERSION, checked_from=2, output=outputs.CHECKPOINT)
# The name in the file of each field of Rows.
_STORED_AS = {field: field for field in Rows._fields} | {
    "updates_per_epoch": "pace",
    "last_step": "touched",
    "in_fp32": "wide",
}
_MAY_CHANGE = (*HARDWARE, "keep_seen")


def check_same_ratings(path: PathLike, ratings: str | None, train: str) -> None:
    """Refuse to let a new run replace the checkpoint of a run on other ratings.

    `ratings` is the fingerprint of all ratings, and `train` that of the training part.
    """
    facts = facts_of(path)
    if facts and facts.get("ratings") != ratings and facts.get("data", {}).get("train") != train:
        split = "" if facts.get("ratings") else ", or on another split of them"
        raise InputError(
            f"{path} is the checkpoint of a run on other ratings{split}.",
            Message("Name another file for {checkpoint}, or remove this one first."),
        )


class Checkpoint(NamedTuple):
    asked: Config  # the settings as they were given
    config: Config  # the settings with all defaults filled in
    data: dict[str, str]  # fingerprints of the ratings that steer training
    history: list[Record]
    policy: dict[str, np.ndarray]
    states: dict[str, State]  # "last", and with early stopping "best"
    chain: dict[str, np.ndarray]  # the arrays of `Loop.memory`, such as the Markov chain of Gibbs sampling
    ratings: str | None  # the fingerprint of the ratings before any were held out, if that is known
    earlier: EarlierPreparation | None

    @classmethod
    def of(cls, loop: Loop, asked: Config, data: dict[str, str], parts: Split) -> "Checkpoint":
        states = {"last": loop.copy_state()} | ({"best": on_host(loop.best, loop.backend.arrays)} if loop.best else {})
        memories = loop.schedule.stored(), states, loop.memory()
        return cls(asked, loop.config, data, loop.history, *memories, parts.source, parts.earlier)

    def save(self, path: PathLike) -> None:
        tensors = {f"policy.{name}": array for name, array in self.policy.items()}
        tensors |= {f"chain.{name}": array for name, array in self.chain.items()}
        for name, state in self.states.items():
            for side, rows in zip(("users", "items"), state, strict=True):
                tensors |= {f"{name}.{side}.{_STORED_AS[part]}": array for part, array in rows._asdict().items()}
                tensors |= table_tensors(rows.factors, f"{name}.{side}.factors")
        settings = {"asked": self.asked.to_dict(), "config": self.config.to_dict()} | policy_facts(self.config)
        facts = settings | {"data": self.data, "history": self.history, "ratings": self.ratings}
        facts["began"] = self.earlier.began if self.earlier else CHECKPOINT_VERSION
        CHECKPOINT.write(path, tensors, facts, self._parse)

    @classmethod
    def load(cls, path: PathLike, tiled: bool = False) -> "Checkpoint":
        """Read a checkpoint. If `tiled`, the large tables stay in the file, for workers to read."""
        with CHECKPOINT.read(path, tiled=(".factors", ".factors_fp32", ".moments") * tiled) as (tensors, facts):
            return cls._parse(tensors, facts)

    @classmethod
    def _parse(cls, tensors: Tensors, facts: Facts) -> "Checkpoint":
        names = {key.partition(".")[0] for key in tensors} - {"policy", "chain"} | {"last"}
        states = {name: (_rows(tensors, f"{name}.users."), _rows(tensors, f"{name}.items.")) for name in names}
        policy, chain = (
            {key.removeprefix(prefix): array for key, array in tensors.items() if key.startswith(prefix)}
            for prefix in ("policy.", "chain.")
        )
        asked, config = stored_config(facts["asked"], facts), trained_config(facts["config"], facts)
        config = method_of(config).resolved(config)
        source = facts.get("ratings"), EarlierPreparation.of(facts)
        return cls(asked, config, facts["data"], facts["history"], policy, states, chain, *source)

    def restore(self, path: PathLike, loop: Loop) -> None:
        """Give the run's progress to a loop that has started from `state_for`."""
        chain = with_sweep_settings(self.chain, loop.memory())
        for name, array in loop.memory().items():
            if name not in chain or chain[name].shape != array.shape or not np.isfinite(chain[name]).all():
                raise InputError(f"{path} is damaged: its chain does not fit its settings.")
            array[...] = chain[name]
        loop.go_on_from(self.history, self.policy, self.states)

    def resumed_config(self, path: PathLike, asked: Config, data: dict[str, str]) -> Config:
        """Return the config to resume with.

        Raise InputError if the data or the settings differ from the stored ones.
        """
        advice = Message("Give the same, or leave out {resume} to start anew.")
        if data.keys() != self.data.keys() or any(data[name] != self.data[name] for name in comparable(self.data)):
            cause = f"{path} was made with other ratings or features, or another split or measure of them."
            repeats = "" if self.ratings else Message("If pairs repeat, read the ratings with {duplicates:last}.")
            raise InputError(cause, advice, repeats)
        given = asdict(asked)
        for name, value in given.items():
            if name not in _MAY_CHANGE and value not in (getattr(self.asked, name), getattr(self.config, name)):
                now = "the default" if value is None else value
                raise InputError(f"{path} was made with {name} {getattr(self.config, name)}, not {now}.", advice)
        # A policy of the user's is stored by its name alone, so the class comes from the settings as they were given.
        changed = {name: given[name] for name in (*_MAY_CHANGE, "precision")}
        changed |= {"blend": False} if self.config.blend and not asked.keep_seen else {}
        return Config(**asdict(self.config) | changed).resolved()

    def state_for(self, path: PathLike, loop: Loop) -> State:
        """Return the last state for a loop to start from. Its shapes are checked, since kernels check no bounds."""
        config, in_fp32 = loop.config, loop.starts_in_fp32
        mixed = config.adaptive
        for rows, start in (pair for state in self.states.values() for pair in zip(state, in_fp32, strict=True)):
            shape = len(start), config.step_rule.moments, config.factors
            same_rows = not isinstance(rows.factors, Packed) or np.array_equal(rows.factors.in_fp32, rows.in_fp32)
            if rows.moments.shape != shape or not same_rows or not (mixed or np.array_equal(rows.in_fp32, start)):
                raise InputError(f"{path} is damaged: its tables do not fit its settings.")
        return self.states["last"]


def _rows(tensors: dict[str, np.ndarray], prefix: str) -> Rows:
    rows = Rows(
        stored_table(tensors, f"{prefix}factors"), *(tensors[prefix + _STORED_AS[part]] for part in Rows._fields[1:])
    )
    expect(rows.in_fp32.dtype == bool and rows.moments.shape[::2] == rows.factors.shape, "tables")
    expect(
        all(getattr(rows, part).shape == rows.factors.shape[:1] for part in ("in_fp32", *(ROW.names or ()))), "tables"
    )
    expect(all(is_finite(part) for part in rows[1:] if part.size and part.dtype.kind == "f"), "values")
    return rows
