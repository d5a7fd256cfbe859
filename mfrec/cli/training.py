"""These commands train a model and show how the run is going, or compile the kernels for that."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated

import mfrec
from mfrec.cli.options import ConfigFile, Flag, Json, RatingsOrSample, option, ratings_or_sample, with_flags
from mfrec.cli.output import check_out, note, point_out_repeats, print_facts
from mfrec.cli.process import NOTES, keeping_results_clean
from mfrec.config import DEFAULT_HOLDOUT, METRICS, Config, Reading, Run, Study
from mfrec.errors import InputError
from mfrec.runtime import outputs
from mfrec.runtime.progress import listening
from mfrec.studies import Result, measure_columns

if TYPE_CHECKING:
    from mfrec.io.ratings import Source
    from mfrec.training.fit import Fit
    from mfrec.training.goal import Request


@contextmanager
def showing_progress(fit: "Fit", saves: bool) -> Iterator[Callable[[Result], None]]:
    """Yield the function that shows an epoch's record: in a bar on a terminal, and elsewhere as a line."""
    config, checkpoint = fit.config, fit.request.run.checkpoint

    def status(record: Result) -> str:
        names = [name for name in record if name.endswith(("rmse", "loss", "ndcg"))]
        figures = [f"{name.replace('_', ' ')} {record[name]:.4f}" for name in names]
        return ", ".join(figures + [f"fp32 {record['fp32_share']:.0%}"] * config.adaptive)

    _introduce(fit, saves)
    try:
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

            columns = "epoch", MofNCompleteColumn(), BarColumn(20), TimeElapsedColumn(), "{task.description}"
            with Progress(*columns, console=Console(file=NOTES), redirect_stdout=False, redirect_stderr=False) as bar:
                task = bar.add_task("", total=config.epochs, completed=fit.loop.epochs_done)
                yield lambda record: bar.update(task, completed=record["epoch"], description=status(record))
        else:
            yield lambda record: note(f"epoch {record['epoch']}/{config.epochs}: {status(record)}")
    except KeyboardInterrupt:
        if checkpoint and os.path.exists(checkpoint):
            note(f"Interrupted. {checkpoint} holds the last whole epoch; add --resume to go on.")
        else:
            note("Interrupted. Nothing was saved; --checkpoint PATH keeps each whole epoch.")
        raise
    if config.adaptive and fit.loop.history and not fit.loop.history[-1]["fp32_share"]:
        note(f"Nothing was promoted: all factors are still in {config.narrow_format}.")
    if config.patience:
        best = "highest validation NDCG" if fit.ranks else "lowest validation RMSE"
        note(f"Keeping epoch {fit.loop.kept_epoch}, which has the {best}.")


def _introduce(fit: "Fit", saves: bool) -> None:
    """Tell the user the split, the data, the backend and the settings that were chosen, before the first epoch."""
    parts, loop, asked, run = fit.parts, fit.loop, fit.request.asked, fit.request.run
    if parts.test_is_set_aside:
        which = {"time": "the newest ", "last": "each user's newest "}.get(parts.by, "")
        later = " The saved model learns them afterwards." if saves else ""
        note(f"Holding out {which}{DEFAULT_HOLDOUT:.0%} of the ratings to test on.{later}")
    if reading := parts.train.schema.description():
        note(reading)
    data, fate = parts.train.describe(), "count as events" if parts.train.has_repeats else "resolved"
    repeats = f" ({data['duplicates']:,} repeats {fate})" if data["duplicates"] else ""
    note(f"Training on {data['ratings']:,} ratings by {data['users']:,} users of {data['items']:,} items{repeats}.")
    chosen = " (chosen by --backend auto)" if asked.backend == "auto" else ""
    note(f"Backend: {loop.backend.name}, {loop.backend.device}{chosen}.")
    if features := {column.name: None for side in loop.features if side for column in side.columns}:
        note(f"Features come from the column(s) {', '.join(map(repr, features))}.")
    if asked.patience and run.validation is None:
        note(f"--patience goes by {len(parts.held['validation']):,} more ratings, set aside from the training ones.")
    if choices := fit.method.choices_made(asked, loop.config, parts.train.optional):
        note(str(choices))
    if run.resume:
        done = loop.epochs_done
        note(f"Resuming after epoch {done}." if done else f"There is no {run.checkpoint} yet; starting from epoch 1.")


_USUAL = [
    "out",
    "goal",
    "test",
    "holdout",
    "split",
    "columns",
    "weights",
    "item_features",
    "quick",
    "factors",
    "epochs",
    "backend",
    "config",
    "report",
    "json",
]


@with_flags(Run, Study, Config, Reading, without=["budget", "trials"], usual=_USUAL)
def train(
    ratings: RatingsOrSample = None,
    config: ConfigFile = None,
    out: Annotated[str | None, option("MODEL", "Save the model to this file.")] = None,
    report: Annotated[str | None, option("FILE", "Write a report with charts to this HTML file.")] = None,
    json: Json = False,
    **flags: Flag,
) -> None:
    """Train a model, and report how good it is on ratings that it has not seen.

    The defaults need no tuning. A usual run is:

    mfrec train ratings.csv --goal lists --out model.safetensors
    """
    from mfrec.runtime.yamlfile import over_config
    from mfrec.training.goal import Request

    given = {name: value for name, value in (flags | {"config": config}).items() if value is not None}
    settings = over_config(given)
    folds = Study.from_dict({"folds": settings.pop("folds", None)}).folds
    request = Request.of(settings, given)
    run = request.run
    paths = [path for path in (run.checkpoint, out, report) if path]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise InputError("--out, --checkpoint and --report must be different files.")
    for path, output in ((run.checkpoint, outputs.CHECKPOINT), (out, outputs.MODEL), (report, outputs.PAGE)):
        check_out(path, output, ratings, config, run.test, run.validation, run.user_features, run.item_features)
    if report:
        from mfrec.studies.tables import check_report_works

        check_report_works()
    source = ratings_or_sample(ratings)
    with keeping_results_clean():
        result = _cross_validate(source, request, folds, out) if folds else _train_once(source, request, out)
    result["synthetic"] = not ratings
    if report:
        from mfrec.studies.report import report_runs

        report_runs(", ".join(ratings or ["synthetic sample"]), result.get("folds", [result]), not ratings, report)
        note(f"Wrote the report to {report}.")
    shown = {key: result.get(key) for name in METRICS for key in (name, f"{name}_se", f"{name}_std")}
    if not folds:
        shown |= {f"test_{name}": count for name, count in result["test"].items() if result["test"]["ratings"]}
        shown |= {"updates_per_second": result["updates_per_second"], "seconds": result["seconds"]["total"]}
        shown |= {name: result[name] for name in ("factor_bytes", "peak_bytes") if request.asked.precision != "fp32"}
    print_facts(result, json, shown | measure_columns(result))


def _train_once(source: "Source", request: "Request", out: str | None) -> Result:
    from mfrec.methods import method_of
    from mfrec.training.run import run

    def save(model: "mfrec.Model") -> None:
        model.save(str(out))
        note(f"Saved the model to {out}.")

    progress = partial(showing_progress, saves=bool(out))
    with method_of(request.asked).compiling_ahead(request.asked), listening(note):
        report, _, parts = run(source, request, save if out else None, progress, test_by_default=True)
    test = report["test"]
    # A split by each user's last events needs users who have several.
    could_split_last = parts.by == "time" and parts.train.summary.counts[0].max() > 1
    if could_split_last and report.get("ndcg") is not None and 2 * test["cold"] > test["ratings"]:
        note(
            f"{test['cold'] / test['ratings']:.0%} of the test pairs have a user or an item that came after training, "
            "and new users just get what is popular now. --split last measures the lists of known users."
        )
    point_out_repeats(report)
    return report


def _cross_validate(source: "Source", request: "Request", folds: int, out: str | None) -> Result:
    from mfrec.studies.folds import fold_reports, open_for_folds, summarize
    from mfrec.training.goal import Request
    from mfrec.training.run import run

    (ratings, request), reports = open_for_folds(source, request), []
    for report in fold_reports(ratings, folds, request):
        reports.append(report)
        note(f"fold {len(reports)}/{folds}: {(metric := request.run.metric(request.asked))} {report[metric]:.4f}")
    if out:
        run(mfrec.Ratings(ratings), Request.of(request.settings | {"holdout": None}), lambda model: model.save(out))
        note(f"Saved a model of all the ratings to {out}.")
    return summarize(reports)


@with_flags(Config, without=["workers", "address", "backend", "gpus"], usual=["config", "goal", "quick"])
def warm(config: ConfigFile = None, **flags: Flag) -> None:
    """Compile the kernels now, as in a container image, so that no first run waits for them.

    That covers the settings that you give; or else the default, the quick setting and lists.
    """
    from mfrec.runtime.yamlfile import over_config
    from mfrec.studies.warm import warm_up

    for name in warm_up(over_config(flags | {"config": config})):
        note(f"Compiled the kernels for {name}.")
