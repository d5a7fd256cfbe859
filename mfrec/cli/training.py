"""Commands that train."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mfrec
from mfrec.cli.options import ConfigFile, Json, ModelPath, RatingsOrSample, RatingsPaths, merged, with_flags
from mfrec.cli.output import check_out, note, print_facts
from mfrec.config import UPDATE_SETTINGS, Config, Reading, Run, sort_settings
from mfrec.errors import InputError

if TYPE_CHECKING:
    from mfrec.training.trainer import Trainer

DEFAULT_HOLDOUT = 0.1


def ratings_or_sample(paths: list[str] | None) -> Any:
    if paths:
        return paths
    from mfrec.data.synthetic import synthesize

    note("No file given: using the built-in synthetic sample.")
    return mfrec.Ratings(synthesize("sample"))


@with_flags(Run, Config, Reading)
def train(
    ratings: RatingsOrSample = None,
    config: ConfigFile = None,
    out: Annotated[str | None, typer.Option(metavar="MODEL", help="Save the model to this file.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Train a model and report its RMSE on held-out ratings."""
    settings = merged(config, flags)
    asked, _, run = sort_settings(settings, Config, Reading, Run)
    inputs = [*(ratings or ()), config, run.test]
    check_out(run.checkpoint, *inputs)
    check_out(out, *inputs)
    if out and run.checkpoint and os.path.realpath(out) == os.path.realpath(run.checkpoint):
        raise InputError("--out and --checkpoint must be two files.")
    source = ratings_or_sample(ratings)
    by_default = run.test is None and run.holdout is None
    with mfrec.Trainer(source, **settings | ({"holdout": DEFAULT_HOLDOUT} if by_default else {})) as trainer:
        if by_default:
            note(f"Holding out {DEFAULT_HOLDOUT:.0%} of the ratings to test on. --holdout 0 trains on all of them.")
        _introduce(trainer, asked, run)
        with _telling_what_is_kept(run.checkpoint):
            _show_progress(trainer)
        if out:
            trainer.model().save(out)
            note(f"Saved the model to {out}.")
        result = trainer.report()
    result["synthetic"] = not ratings
    test = {f"test_{name}": count for name, count in result["test"].items() if result["test"]["ratings"]}
    speed = {"updates_per_second": result["updates_per_second"], "seconds": result["seconds"]["total"]}
    print_facts(
        result, json, {name: result.get(name) for name in ("rmse", "mae", "rmse_warm", "ndcg", "recall")} | test | speed
    )


@with_flags(Config, Reading, only=[*UPDATE_SETTINGS, *vars(Reading())], defaults=False)
def update(
    model: ModelPath,
    ratings: RatingsPaths,
    out: Annotated[str, typer.Option(metavar="MODEL", help="Save the new model here. It may be the old one.")],
    json: Json = False,
    **settings: Any,
) -> None:
    """Add new ratings, users and items to a model. Settings default to the model's own."""
    check_out(out, *ratings)
    old = mfrec.load(model)
    new = mfrec.update(old, ratings, **settings)
    new.save(out)
    note(f"Saved the model to {out}.")
    before, after = old.describe(), new.describe()
    print_facts({f"new_{name}": after[name] - before[name] for name in ("ratings", "users", "items")}, json)


def _introduce(trainer: "Trainer", asked: Config, run: Run) -> None:
    backend, data = trainer._loop.backend, trainer._train.describe()
    repeats = f" ({data['duplicates']:,} repeats resolved)" if data["duplicates"] else ""
    chosen = " (chosen by --backend auto)" if asked.backend == "auto" else ""
    note(f"Training on {data['ratings']:,} ratings by {data['users']:,} users of {data['items']:,} items{repeats}.")
    note(f"Backend: {backend.name}, {backend.device}{chosen}.")
    if run.resume:
        done = len(trainer.history)
        note(f"Resuming after epoch {done}." if done else f"There is no {run.checkpoint} yet; starting from epoch 1.")


@contextmanager
def _telling_what_is_kept(checkpoint: str | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if checkpoint and os.path.exists(checkpoint):
            note(f"Interrupted. {checkpoint} holds the last whole epoch; add --resume to go on.")
        else:
            note("Interrupted. Nothing was saved; --checkpoint PATH keeps each whole epoch.")
        raise


def _show_progress(trainer: "Trainer") -> None:
    """A bar on a terminal, and elsewhere a line for each epoch."""
    config = trainer.config

    def status(record: dict[str, Any]) -> str:
        figures = [
            f"{name.replace('_', ' ')} {value:.4f}" for name, value in record.items() if name.endswith(("rmse", "loss"))
        ]
        mixed = config["precision"] in ("switch", "mascot")
        return ", ".join(figures + [f"fp32 {record['fp32_share']:.0%}"] * mixed)

    if not sys.stderr.isatty():
        for record in trainer:
            note(f"epoch {record['epoch']}/{config['epochs']}: {status(record)}")
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = "epoch", MofNCompleteColumn(), BarColumn(20), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        bar = progress.add_task("", total=config["epochs"], completed=len(trainer.history))
        for record in trainer:
            progress.update(bar, completed=record["epoch"], description=status(record))
