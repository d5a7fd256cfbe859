"""The settings as keyword arguments, for editors and type checkers.

`python -m tests.generate` writes this file from config.py, which is the place to edit.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict

Table: TypeAlias = Any  # a path, a list of paths, a data frame, or Ratings
Columns: TypeAlias = str | Sequence[str] | Mapping[str, str]


# fmt: off
class ReadingSettings(TypedDict, total=False):
    columns: Columns | None
    """Roles in file order, as item,user,_,rating,timestamp,weight,event; or header names, as user=who,item=what,rating=stars."""
    sep: str | None
    """Field separator: a character, '::', 'tab' or 'space'. Default: from the first lines."""
    encoding: str | None
    """Text encoding, such as latin-1 or utf-16. Default: utf-8."""
    format: Literal["auto", "text", "jsonl", "parquet", "npz", "mtx", "netflix", "yahoo", "table", "lists", "nested", "libfm"] | None
    """auto detects the layout. table, lists, nested and libfm must be named. Default: auto."""
    duplicates: Literal["last", "first", "latest", "mean", "sum", "count", "error"] | None
    """What a repeated user and item keeps. Default: for lists, each repeat is an event; for ratings, the newest stays, or without timestamps the last."""
    weights: str | Mapping[str, float] | None
    """The weight of each name in the column of events, as view=1,buy=10,return=-10. A negative weight counts against the item."""
    missing: str | float | Sequence[str | float] | None
    """Drop the ratings that have one of these values, as -1 or 99,NA. A word also drops empty fields. none says that a value such as 99 is a real rating."""
    time_format: str | None
    """How dates are written, in strptime's codes, as '%d/%m/%Y'. Default: any way that can mean only one thing."""


class UpdateSettings(ReadingSettings, total=False):
    epochs: int | None
    """Passes over the training ratings; with gibbs, ten each. Default: 20; 10 for lists and gibbs; 40 for softmax."""
    lr: float | None
    """Initial step. Default: chosen for the optimizer and the epochs."""
    seed: int | None
    """Seed of all random choices. Default: 0."""
    threads: int | None
    """CPU threads. Default: all that this process may use."""
    deterministic: bool | None
    """The same factors, bit for bit, on any number of threads. Default: False."""


class TrainSettings(ReadingSettings, total=False):
    goal: Literal["ratings", "lists"] | None
    """Predict ratings, or make lists that people pick from. Default: ratings, if the file has any."""
    factors: int | None
    """Factors per user and per item; 0 gives the biases alone. Default: 128."""
    biases: bool | None
    """Learn a bias per user and per item. Default: True."""
    standardize: bool | None
    """Train on ratings scaled to mean 0 and deviation 1. Default: True."""
    rescale: str | Sequence[float] | None
    """With standardize=False, train on ratings mapped onto this range, as 1,5. Results stay in your units."""
    audience_factors: bool | None
    """Also learn from who rated each item, not only how. Uses 16 of the factors. Default: on from 32 factors, unless with sgd, softmax or lists."""
    loss: Literal["squared", "absolute", "kl", "logistic", "hinge", "squared-hinge", "softmax", "confidence"] | None
    """squared predicts ratings. absolute predicts their median, for the least MAE. kl predicts amounts of 0 or more. logistic predicts the chance of a like. hinge tells likes from dislikes by a margin. squared-hinge does so smoothly. softmax ranks clicks or purchases. confidence is what the goal lists trains. Default: by the goal."""
    time: bool | None
    """Let the biases of ratings move with their timestamps. Default: False."""
    likes_from: float | None
    """For the losses of likes: the lowest rating that is a like. Default: the higher one, if there are just two."""
    nonnegative: bool | None
    """Keep all factors at 0 or above. Default: False."""
    negatives: int | None
    """softmax: items sampled against each positive. 1 gives BPR. Default: 128."""
    keep_seen: bool | None
    """Store each user's events, to leave their items out of lists and to update the model from them. Default: True."""
    solver: Literal["sgd", "als", "gibbs"] | None
    """gibbs is Bayesian: it is slower and more accurate, needs no penalty, and gives intervals. Default: als for lists, else sgd."""
    epochs: int | None
    """Passes over the training ratings; with gibbs, ten each. Default: 20; 10 for lists and gibbs; 40 for softmax."""
    quick: bool | None
    """Choose a short run for the density of the ratings, with fewer factors and no trial of the penalty."""
    patience: int | None
    """Stop after this many epochs without a better validation RMSE or NDCG, and keep the best."""
    optimizer: Literal["rowwise", "sgd", "adam"] | None
    """rowwise: a step per row. sgd: one step for all rows. adam: a step per factor. Default: rowwise."""
    lr: float | None
    """Initial step. Default: chosen for the optimizer and the epochs."""
    lr_decay: float | None
    """With sgd, epoch t has the step lr / (1 + lr_decay * t^1.5). Default: 0.1."""
    reg: float | None
    """A row with n ratings has the penalty reg + reg_count / n. Default: found on a sample of the training ratings."""
    reg_count: float | None
    """The part of the penalty that falls with a row's ratings. Default: found with reg."""
    l1: float | None
    """An L1 penalty with each rating, which sets small factors to 0. Default: 0.0."""
    init_std: float | None
    """Deviation of the initial factors. Default: chosen for the optimizer and the epochs."""
    order: Literal["users", "shuffled"] | None
    """Visit ratings by user (faster) or shuffled. Default: users."""
    seed: int | None
    """Seed of all random choices. Default: 0."""
    blend: bool | None
    """Add what follows what, what goes together and what a user takes again to the factors' score. Default: on, unless with keep_seen=False."""
    confidence: float | None
    """How much more an event counts than its absence. Default: found on a slice of the training data, as are the next three, unless reg is given."""
    half_life: str | float | None
    """The time after which an event counts half, as 12h, 30d or 2w; a bare number is in the timestamps' unit."""
    recency: float | None
    """How much a user's recent events count, from 0 to 1."""
    trend: float | None
    """How much is added to the score of the item that is most popular now."""
    damping: bool | None
    """Take the logarithm of counts, ratings and weights. Default: on."""
    precision: Literal["fp32", "fp16", "switch", "mascot", "mpt", "muppet", "afp"] | None
    """How factors are stored. Default: fp32."""
    rounding: Literal["stochastic", "nearest"] | None
    """To fp16. Default: stochastic for fp16, else nearest."""
    groups: int | None
    """mascot: groups of users, and of items, by rating count. Default: 100."""
    threshold: float | None
    """Growth of the gradient statistic that promotes to fp32. Default: 20 for mascot, 3 for switch."""
    sample_share: float | None
    """Share of the updates that is sampled in a check. Default: 0.05."""
    interval: int | None
    """Epochs between checks. Default: 2 for mascot, 4 for switch."""
    first_check: int | None
    """Epochs before the first check, which sets the baseline. Default: 5."""
    backend: Literal["auto", "cpu", "cuda", "ray"] | None
    """Where to train. auto says what it chose. Default: auto."""
    threads: int | None
    """CPU threads. Default: all that this process may use."""
    workers: int | None
    """ray: worker processes. Each has threads threads, or else its share of this machine's. Default: 2."""
    address: str | None
    """ray: the cluster to join. Default: start one on this machine's loopback."""
    gpus: bool | None
    """ray: each worker trains on a GPU of its own. Default: False."""
    deterministic: bool | None
    """The same factors, bit for bit, on any number of threads. Default: False."""
    test: Table | None
    """Ratings to report the RMSE or the NDCG on. They never steer training."""
    holdout: float | None
    """Share of the ratings to test on, if there is no test. They stay out of the model. With split='last', 1 leaves out each user's last. Default: 0.1, which the saved model learns afterwards."""
    split: Literal["random", "time", "last"] | None
    """Hold out at random, the newest ratings (time), or each user's newest (last). For lists it also says how their settings are tried out. Default: random; for lists, time with timestamps and last with positions."""
    validation: Table | None
    """Ratings that may steer the choice of epoch or settings. Default: a slice of the training ratings, where one is needed."""
    item_features: Table | None
    """A table of items: their id, and then categories, lists such as Comedy|Drama, and numbers."""
    user_features: Table | None
    """Such a table of users."""
    item_columns: str | Sequence[str] | None
    """The columns of item_features to use, as genres,year. Default: all."""
    user_columns: str | Sequence[str] | None
    """The columns of user_features to use."""
    top: int | None
    """Also measure lists of N items, beside popularity, and let their NDCG steer patience and tune. Default: 10, for a model that predicts no ratings."""
    relevant: float | None
    """In measuring lists, count only held-out ratings of at least this. Default: all count."""
    include_seen: bool | None
    """In measuring lists, let them hold items that the user has had, as for groceries. Default: False."""
    checkpoint: str | PathLike[str] | None
    """Save the whole training state to this file after each epoch."""
    resume: bool | None
    """Go on from the checkpoint, if it exists. Default: False."""
