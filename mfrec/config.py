"""Every setting, defined once. A field here is a flag, a YAML key and a keyword argument."""

import codecs
import contextlib
import copy
import math
import numbers
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

from mfrec.errors import InputError, Message, Setting, Text, suggest
from mfrec.objectives.losses import LOSSES, Loss
from mfrec.objectives.optimizers import DEFAULT_EPOCHS, OPTIMIZERS, Optimizer

if TYPE_CHECKING:
    import numpy as np

DEFAULT_FACTORS, MAX_FACTORS = 128, 1024
MAX_WEIGHT = 1e18
MOST_BANDS = 1024  # of users, and of items
DEFAULT_HOLDOUT = 0.1
AUDIENCE_FACTORS = 16  # item factors that audience_factors fixes; the CPU kernels skip them as one vector
_SECONDS = {"second": 1, "min": 60, "hour": 3600, "day": 86_400, "week": 604_800, "year": 31_557_600}
ADAPTIVE = ("switch", "mascot")
UPDATE_SETTINGS = ("epochs", "lr", "seed", "threads", "deterministic")
FEATURE_SETTINGS = ("user_features", "item_features", "user_columns", "item_columns")
MEASURE_SETTINGS = ("top", "relevant", "include_seen")  # how lists are measured
HARDWARE = ("backend", "threads", "workers", "address", "gpus")  # where a run takes place, not what it is
ON_THIS_CPU: dict[str, Any] = {"backend": "cpu", "workers": None, "address": None, "gpus": False}
# The figures that sum up a run. Each but the coverage has its standard error, under its name with "_se" added.
ERROR_METRICS, LIKE_METRICS = ("rmse", "mae", "rmse_warm"), ("log_loss", "auc", "accuracy")
LIST_METRICS = ("ndcg", "recall", "precision", "mrr", "hit_rate", "mean_popularity", "coverage")
METRICS = (*ERROR_METRICS, *LIKE_METRICS, *LIST_METRICS)
# What a run is compared with, and the metric that each has in its `baselines`.
BASELINE_METRICS = {"popular": "ndcg", "recent": "ndcg", "own_items": "ndcg", "mean": "rmse", "biases": "rmse"}
BASELINE_PRECISIONS = ("mpt", "muppet", "afp")
# Maps a setting and some of its values to the settings that have an effect only with one of those values.
ONLY_WITH: dict[tuple[str, tuple[str, ...]], tuple[str, ...]] = {
    **{("loss", (name,)): loss.settings for name, loss in LOSSES.items()},
    **{("optimizer", (name,)): optimizer.settings for name, optimizer in OPTIMIZERS.items()},
    ("loss", tuple(name for name, loss in LOSSES.items() if loss.log_odds)): ("likes_from",),
    ("precision", ("fp16", *ADAPTIVE)): ("rounding",),
    ("precision", ADAPTIVE): ("threshold", "sample_share", "interval", "first_check"),
    ("precision", ("mascot",)): ("groups",),
}


@dataclass(frozen=True)
class Rule:
    """What a setting may hold. Bounds are inclusive."""

    kind: type
    help: Text
    panel: str
    low: float = 0
    high: float = math.inf
    choices: Collection[str] = ()
    converts: tuple[type, ...] = ()  # the types that Python may give in place of text
    python_type: str = ""  # of such a setting, as source

    def check(self, name: str, value: object) -> Any:
        """The value as `kind`. Numbers may come as text, because YAML reads 1e-3 that way."""
        if self.kind is object:  # a path, or Ratings from Python
            return value
        if isinstance(value, self.converts):
            value = _as_text(value)
        if self.kind is bool:
            if str(value).lower() in ("true", "false"):
                return str(value).lower() == "true"
            wanted = "true or false"
        elif self.choices:
            if isinstance(value, str) and value.strip().lower() in self.choices:
                return value.strip().lower()
            wanted = f"one of {', '.join(self.choices)}"
        elif self.kind is str:
            if isinstance(value, str | os.PathLike) and os.fspath(value):
                return os.fspath(value)
            wanted = "text"
        else:
            if type(value) is self.kind and self.low <= value <= min(self.high, 2**53):  # type: ignore[operator]
                return value
            try:
                number = float(value) if isinstance(value, numbers.Real | str) and type(value) is not bool else math.nan
            except (ValueError, OverflowError):
                number = math.nan
            if math.isfinite(number) and self.low <= number <= self.high and self.kind(number) == number:
                return self.kind(number)
            span = f" of at least {self.low}" if self.high == math.inf else f" from {self.low} to {self.high}"
            wanted = f"a {'whole ' if self.kind is int else ''}number{span if self.low > -math.inf else ''}"
        raise InputError(f"{name} must be {wanted}, not {value!r:.60}.")


def _setting(default: object, kind: type, panel: str, help: Text, *bounds: Any, **options: Any) -> Any:
    """A dataclass field. `bounds` and `options` are those of Rule, but `choices` may be one text with spaces."""
    if isinstance(choices := options.get("choices"), str):
        options["choices"] = choices.split()
    return field(default=default, metadata={"rule": Rule(kind, help, panel, *bounds, **options)})


def rule_of(setting: Field[object]) -> Rule:
    return setting.metadata["rule"]


def parse_duration(text: str) -> tuple[float, bool]:
    """The number, and whether it is in seconds because the text has a unit."""
    number, unit = re.fullmatch(r"(?s)(.*?)\s*([a-z]*)", text.strip().lower()).groups()  # type: ignore[union-attr]
    unit = next((name for name in _SECONDS if unit in (name[0], name, name + "s") and unit != "m"), unit)
    with contextlib.suppress(ValueError, KeyError):
        if 0 < (length := float(number) * (_SECONDS[unit] if unit else 1)) < math.inf:
            return length, bool(unit)
    raise InputError(f"half_life must be a time such as 90min, 12h, 30d, 2w or 1y, or a number; not {text!r:.60}.")


def _as_text(value: object) -> str:
    """A number, a sequence or a mapping, as its flag would have it."""
    if isinstance(value, Mapping):
        return ",".join(f"{name}={entry}" for name, entry in value.items())
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def parse_range(text: str) -> tuple[float, float]:
    with contextlib.suppress(ValueError):
        low, high = map(float, text.split(","))
        if -1e6 <= low < high <= 1e6:
            return low, high
    raise InputError(f"rescale must be the lowest and the highest rating, as in 1,5; not {text!r:.60}.")


@dataclass(frozen=True)
class Settings:
    """Fields that are checked on construction. None stands for the default."""

    def __post_init__(self) -> None:
        self._take(vars(self))

    def _take(self, values: Mapping[str, object]) -> None:
        ours, settings = vars(self), self.__dataclass_fields__
        for name, value in values.items():
            default = settings[name].default
            ours[name] = default if value is None or value is default else rule_of(settings[name]).check(name, value)
        self._check_together()

    def _check_together(self) -> None:
        """Refuse values that contradict each other."""

    def replaced(self, values: Mapping[str, object]) -> Self:
        """Only these values are checked again, as a short run makes dozens of copies."""
        (other := copy.copy(self))._take(values)
        return other

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**values)


# fmt: off
@dataclass(frozen=True)
class Config(Settings):
    """The model, how it is trained, and where. `resolved` fills the defaults that depend on other settings."""

    goal: str = _setting(None, str, "Model", "Predict ratings, or make lists that people pick from. Default: ratings, if the file has any.", choices="ratings lists")
    factors: int = _setting(None, int, "Model", "Factors per user and per item; 0 gives the biases alone. Default: 128.", 0, MAX_FACTORS)
    biases: bool = _setting(True, bool, "Model", "Learn a bias per user and per item.")
    standardize: bool = _setting(True, bool, "Model", "Train on ratings scaled to mean 0 and deviation 1.")
    rescale: str = _setting(None, str, "Model", Message("With {standardize:False}, train on ratings mapped onto this range, as 1,5. Results stay in your units."), converts=(list, tuple), python_type="str | Sequence[float]")
    audience_factors: bool = _setting(None, bool, "Model", "Also learn from who rated each item, not only how. Uses 16 of the factors. Default: on from 32 factors, unless with sgd, softmax or lists.")
    loss: str = _setting(None, str, "Model", " ".join(f"{name} {loss.purpose}." for name, loss in LOSSES.items()) + " Default: by the goal.", choices=LOSSES)
    time: bool = _setting(False, bool, "Model", "Let the biases of ratings move with their timestamps.")
    likes_from: float = _setting(None, float, "Model", "For the losses of likes: the lowest rating that is a like. Default: the higher one, if there are just two.", -math.inf)
    nonnegative: bool = _setting(False, bool, "Model", "Keep all factors at 0 or above.")
    negatives: int = _setting(128, int, "Model", "softmax: items sampled against each positive. 1 gives BPR.", 1, 4096)
    keep_seen: bool = _setting(True, bool, "Model", "Store each user's events, to leave their items out of lists and to update the model from them.")

    solver: str = _setting(None, str, "Training", "gibbs is Bayesian: it is slower and more accurate, needs no penalty, and gives intervals. Default: als for lists, else sgd.", choices="sgd als gibbs")
    epochs: int = _setting(None, int, "Training", "Passes over the training ratings; with gibbs, ten each. Default: 20; 10 for lists and gibbs; 40 for softmax.", 1, 1_000_000)
    quick: bool = _setting(None, bool, "Training", "Choose a short run for the density of the ratings, with fewer factors and no trial of the penalty.")
    patience: int = _setting(None, int, "Training", "Stop after this many epochs without a better validation RMSE or NDCG, and keep the best.", 1, 1_000_000)
    optimizer: str = _setting("rowwise", str, "Training", " ".join(f"{name}: {optimizer.purpose}." for name, optimizer in OPTIMIZERS.items()), choices=OPTIMIZERS)
    lr: float = _setting(None, float, "Training", "Initial step. Default: chosen for the optimizer and the epochs.", 1e-12, 1e6)
    lr_decay: float = _setting(0.1, float, "Training", "With sgd, epoch t has the step lr / (1 + lr_decay * t^1.5).")
    reg: float = _setting(None, float, "Training", "A row with n ratings has the penalty reg + reg_count / n. Default: found on a sample of the training ratings.", 0, 1e6)
    reg_count: float = _setting(None, float, "Training", "The part of the penalty that falls with a row's ratings. Default: found with reg.", 0, 1e6)
    l1: float = _setting(0.0, float, "Training", "An L1 penalty with each rating, which sets small factors to 0.", 0, 1e6)
    init_std: float = _setting(None, float, "Training", "Deviation of the initial factors. Default: chosen for the optimizer and the epochs.", 0, 100)
    order: str = _setting("users", str, "Training", "Visit ratings by user (faster) or shuffled.", choices="users shuffled")
    seed: int = _setting(0, int, "Training", "Seed of all random choices.", 0, 2**32 - 1)

    blend: bool = _setting(None, bool, "Lists", Message("Add what follows what, what goes together and what a user takes again to the factors' score. Default: on, unless with {keep_seen:False}."))
    confidence: float = _setting(None, float, "Lists", Message("How much more an event counts than its absence. Default: found on a slice of the training data, as are the next three, unless {reg} is given."), 1e-3, 1e4)
    half_life: str = _setting(None, str, "Lists", "The time after which an event counts half, as 12h, 30d or 2w; a bare number is in the timestamps' unit.", converts=(numbers.Real,), python_type="str | float")
    recency: float = _setting(None, float, "Lists", "How much a user's recent events count, from 0 to 1.", 0, 1)
    trend: float = _setting(None, float, "Lists", "How much is added to the score of the item that is most popular now.", 0, 1e6)
    damping: bool = _setting(None, bool, "Lists", "Take the logarithm of counts, ratings and weights. Default: on.")

    precision: str = _setting("fp32", str, "Precision", "How factors are stored.", choices="fp32 fp16 switch mascot mpt muppet afp")
    rounding: str = _setting(None, str, "Precision", "To fp16. Default: stochastic for fp16, else nearest.", choices="stochastic nearest")
    groups: int = _setting(100, int, "Precision", "mascot: groups of users, and of items, by rating count.", 1, 1000)
    threshold: float = _setting(None, float, "Precision", "Growth of the gradient statistic that promotes to fp32. Default: 20 for mascot, 3 for switch.")
    sample_share: float = _setting(0.05, float, "Precision", "Share of the updates that is sampled in a check.", 1e-4, 1)
    interval: int = _setting(None, int, "Precision", "Epochs between checks. Default: 2 for mascot, 4 for switch.", 1, 1_000_000)
    first_check: int = _setting(5, int, "Precision", "Epochs before the first check, which sets the baseline.", 0, 1_000_000)

    backend: str = _setting("auto", str, "Hardware", "Where to train. auto says what it chose.", choices="auto cpu cuda ray")
    threads: int = _setting(None, int, "Hardware", "CPU threads. Default: all that this process may use.", 1, 1024)
    workers: int = _setting(None, int, "Hardware", Message("ray: worker processes. Each has {threads} threads, or else its share of this machine's. Default: 2."), 1, 512)
    address: str = _setting(None, str, "Hardware", "ray: the cluster to join. Default: start one on this machine's loopback.")
    gpus: bool = _setting(False, bool, "Hardware", "ray: each worker trains on a GPU of its own.")
    deterministic: bool = _setting(False, bool, "Hardware", "The same factors, bit for bit, on any number of threads.")

    def _check_together(self) -> None:
        if self.rescale:
            parse_range(self.rescale)
        if self.factors is None and not self.quick:
            object.__setattr__(self, "factors", DEFAULT_FACTORS)
        if self.audience_factors and self._factors_or_default <= AUDIENCE_FACTORS:
            raise InputError(Message("{audience_factors} takes {} of the factors, so it needs more {factors} than that.", AUDIENCE_FACTORS))
        if self.half_life:
            parse_duration(self.half_life)
        self._settle_goal()
        if self.factors == 0 and not (self.biases and self.objective.predicts_ratings):
            raise InputError(Message("{factors:0} gives the biases of ratings alone, so it needs {biases:True} and {goal:ratings}."))
        if self.nonnegative and self.standardize and not self.biases and not self.objective.log_odds:
            raise InputError(Message("With {nonnegative:True} and {biases:False} no prediction could be below the mean. Add {standardize:False}."))

    @property
    def _factors_or_default(self) -> int:
        return DEFAULT_FACTORS if self.factors is None else self.factors

    def _settle_goal(self) -> None:
        """The goal picks the loss, and that the solver. Only lists keep a goal, so that a config takes any other loss."""
        default = next(name for name, loss in LOSSES.items() if loss.goal == (self.goal or "ratings"))
        loss = LOSSES[self.loss or default]
        if self.goal and not (loss.predicts_ratings if self.goal == "ratings" else loss.goal == self.goal):
            raise InputError(Message("{loss:{}} does not go with {goal:{}}. Give only one of them.", loss.name, self.goal))
        object.__setattr__(self, "loss", loss.name)
        object.__setattr__(self, "solver", self.solver or loss.solver)
        object.__setattr__(self, "goal", None if loss.predicts_ratings else loss.goal)

    @property
    def objective(self) -> Loss:
        """The record of the loss."""
        return LOSSES[self.loss]

    @property
    def step_rule(self) -> Optimizer:
        """The record of the optimizer."""
        return OPTIMIZERS[self.optimizer]

    @property
    def centred(self) -> bool:
        """Whether the model has the mean rating as a term of its own."""
        return self.standardize or self.biases

    @property
    def timed(self) -> bool:
        return self.time and not self.objective.uses_strength

    @property
    def rescaled_range(self) -> tuple[float, float] | None:
        return parse_range(self.rescale) if self.rescale else None

    def penalties(self, counts: "np.ndarray") -> "np.ndarray":
        return self.objective.penalties(counts, self)

    def filled(self, defaults: Mapping[str, object]) -> Self:
        """With these values for the settings that have none."""
        return self.replaced({name: value for name, value in defaults.items() if getattr(self, name) is None})

    def resolved(self, method_defaults: Mapping[str, object] | None = None) -> Self:
        """With a method's defaults, and then those that all methods share."""
        shared = {
            "epochs": DEFAULT_EPOCHS,
            "factors": DEFAULT_FACTORS,
            "audience_factors": self._factors_or_default >= 2 * AUDIENCE_FACTORS and not self.nonnegative,
            "workers": 2 if self.backend == "ray" else None,
            "rounding": "stochastic" if self.precision == "fp16" else "nearest",
            "threshold": 3 if self.precision == "switch" else 20,
            "interval": 4 if self.precision == "switch" else 2,
        }
        return self.filled({**shared, **(method_defaults or {})})


@dataclass(frozen=True)
class Reading(Settings):
    """How a file of ratings is read."""

    columns: str = _setting(None, str, "Reading", "Roles in file order, as item,user,_,rating,timestamp,weight,event; or header names, as user=who,item=what,rating=stars.", converts=(list, tuple, Mapping), python_type="Columns")
    sep: str = _setting(None, str, "Reading", "Field separator: a character, '::', 'tab' or 'space'. Default: from the first lines.")
    encoding: str = _setting("utf-8", str, "Reading", "Text encoding, such as latin-1 or utf-16.")
    format: str = _setting("auto", str, "Reading", "auto detects the layout. table, lists, nested and libfm must be named.", choices="auto text jsonl parquet npz mtx netflix yahoo table lists nested libfm")
    duplicates: str = _setting(None, str, "Reading", "What a repeated user and item keeps. Default: for lists, each repeat is an event; for ratings, the newest stays, or without timestamps the last.", choices="last first latest mean sum count error")
    weights: str = _setting(None, str, "Reading", "The weight of each name in the column of events, as view=1,buy=10,return=-10. A negative weight counts against the item.", converts=(Mapping,), python_type="str | Mapping[str, float]")
    missing: str = _setting(None, str, "Reading", "Drop the ratings that have one of these values, as -1 or 99,NA. A word also drops empty fields. none says that a value such as 99 is a real rating.", converts=(numbers.Real, list, tuple), python_type="str | float | Sequence[str | float]")
    time_format: str = _setting(None, str, "Reading", "How dates are written, in strptime's codes, as '%d/%m/%Y'. Default: any way that can mean only one thing.")

    def _check_together(self) -> None:
        self.event_weights()
        if self.time_format and "%" not in self.time_format:
            raise InputError(Message("{time_format} takes strptime's codes, as in '%d/%m/%Y %H:%M'; not {!r:.60}.", self.time_format))
        try:
            "".encode(self.encoding)
            codecs.lookup(self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"Unknown encoding {self.encoding!r}. Try utf-8, latin-1, cp1252 or utf-16.") from None

    @property
    def missing_values(self) -> list[str]:
        return [value.strip() for value in self.missing.split(",")] if self.missing else []

    @property
    def named_columns(self) -> dict[str, str]:
        """The header name that `columns` gives each role."""
        pairs = (word.partition("=") for word in (self.columns or "").split(","))
        return {role.strip().lower(): name.strip() for role, _, name in pairs if name}

    @property
    def has_negative_weights(self) -> bool:
        return any(weight < 0 for weight in self.event_weights().values())

    def event_weights(self) -> dict[str, float]:
        """`weights`, with the names in lower case."""
        pairs = [entry.rpartition("=") for entry in self.weights.split(",")] if self.weights else []
        names = [name.strip().lower() for name, _, _ in pairs]
        if not all(names) or len(set(names)) < len(names):
            raise InputError(Message("{weights} must name each event once, as in view=1,cart=3,buy=10; not {!r:.60}.", self.weights))
        weight = Rule(float, "", "", -MAX_WEIGHT, MAX_WEIGHT)
        return {name: weight.check(f"The weight of {name!r}", pair[2]) for name, pair in zip(names, pairs, strict=True)}


@dataclass(frozen=True)
class Run(Settings):
    """What one run is measured on, and what it keeps on disk."""

    test: Any = _setting(None, object, "Data", "Ratings to report the RMSE or the NDCG on. They never steer training.")
    holdout: float = _setting(None, float, "Data", Message("Share of the ratings to test on, if there is no {test}. They stay out of the model. With {split:last}, 1 leaves out each user's last. Default: 0.1, which the saved model learns afterwards."), 0, 1)
    split: str = _setting(None, str, "Data", "Hold out at random, the newest ratings (time), or each user's newest (last). For lists it also says how their settings are tried out. Default: random; for lists, time with timestamps and last with positions.", choices="random time last")
    validation: Any = _setting(None, object, "Data", "Ratings that may steer the choice of epoch or settings. Default: a slice of the training ratings, where one is needed.")
    item_features: Any = _setting(None, object, "Features", "A table of items: their id, and then categories, lists such as Comedy|Drama, and numbers.")
    user_features: Any = _setting(None, object, "Features", "Such a table of users.")
    item_columns: str = _setting(None, str, "Features", Message("The columns of {item_features} to use, as genres,year. Default: all."), converts=(list, tuple), python_type="str | Sequence[str]")
    user_columns: str = _setting(None, str, "Features", Message("The columns of {user_features} to use."), converts=(list, tuple), python_type="str | Sequence[str]")
    top: int = _setting(None, int, "Data", Message("Also measure lists of N items, beside popularity, and let their NDCG steer {patience} and tune. Default: 10, for a model that predicts no ratings."), 1, 2**31 - 1)
    relevant: float = _setting(None, float, "Data", "In measuring lists, count only held-out ratings of at least this. Default: all count.", -math.inf)
    include_seen: bool = _setting(False, bool, "Data", "In measuring lists, let them hold items that the user has had, as for groceries.")
    checkpoint: str = _setting(None, str, "Data", "Save the whole training state to this file after each epoch.", python_type="str | PathLike[str]")
    resume: bool = _setting(False, bool, "Data", "Go on from the checkpoint, if it exists.")

    def _check_together(self) -> None:
        for columns, table in (("user_columns", "user_features"), ("item_columns", "item_features")):
            if getattr(self, columns) and getattr(self, table) is None:
                raise InputError(Message("{} needs {}.", Setting(columns), Setting(table, "FILE")))
        if self.holdout == 1 and self.split != "last":
            raise InputError(Message("{holdout:1} leaves out each user's last rating, and so needs {split:last}."))
        if self.test is not None and self.holdout:
            raise InputError(Message("Give {test} or {holdout}, not both."))
        if self.resume and not self.checkpoint:
            raise InputError(Message("{resume:True} needs {checkpoint:PATH}, the file to go on from."))

    @property
    def features(self) -> dict[str, object]:
        """The settings of features, for another run on the same users and items."""
        return {name: getattr(self, name) for name in FEATURE_SETTINGS}

    def metric(self, config: Config) -> str:
        """The figure that sums up and steers a run."""
        return "ndcg" if self.top or self.relevant is not None or self.include_seen else config.objective.metric

    def needs_times(self, config: Config) -> bool:
        """Whether timestamps must be read: for the model, for the split, or for the NDCG's baseline of recent popularity."""
        return config.timed or self.split in ("time", "last") or self.metric(config) == "ndcg"


@dataclass(frozen=True)
class Study(Settings):
    """How many runs to make."""

    folds: int = _setting(None, int, "Data", Message("Cross-validate on this many folds, and report the mean and the deviation. With {split:time} they roll forward."), 2, 1000)
    budget: float = _setting(60, float, "Search", "Seconds to search for.", 0, 1e9)
    trials: int = _setting(None, int, "Search", "Stop after this many trials, if there is time left.", 1, 10**9)


@dataclass(frozen=True)
class Ranking(Settings):
    """What a list of items may hold."""

    top: int = _setting(10, int, "Lists", "Items in each list.", 1, 2**31 - 1)
    min_ratings: int | None = _setting(None, int, "Lists", "List only those with this many training ratings or more.", 0, 2**53)
    include_seen: bool = _setting(False, bool, "Lists", "Also list items that the user has rated.")
    only_seen: bool = _setting(False, bool, "Lists", "List only items that the user has had, as for 'buy again'.")
    per_category: int | None = _setting(None, int, "Lists", "List at most this many items of each category in the catalogue.", 1, 2**31 - 1)

    @property
    def with_seen(self) -> bool:
        return self.include_seen or self.only_seen
# fmt: on


def sort_settings(values: Mapping[str, object], *groups: type[Settings]) -> list[Any]:
    """One instance of each group, filled from a flat mapping. An unknown key is an error."""
    known = [setting.name for group in groups for setting in fields(group)]
    for key in values:
        if key not in known:
            if "variants" in values:
                raise InputError("This config describes an experiment. Run it with 'mfrec experiment'.")
            raise InputError(f"Unknown setting {key!r}. {suggest(str(key).lower(), known)}")
    return [group(**{setting.name: values.get(setting.name) for setting in fields(group)}) for group in groups]
