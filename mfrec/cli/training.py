"""Commands that train."""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import mfrec
from mfrec.cli.options import ConfigFile, Flag, Json, RatingsOrSample, option, ratings_or_sample, with_flags
from mfrec.cli.output import check_out, note, point_out_repeats, print_facts
from mfrec.cli.progress import follow
from mfrec.cli.streams import keeping_results_clean
from mfrec.config import DEFAULT_HOLDOUT, METRICS, Config, Reading, Run, Study, sort_settings
from mfrec.errors import InputError
from mfrec.runtime import outputs
from mfrec.studies import Result, measure_columns

if TYPE_CHECKING:
    from mfrec.data.ratings import Source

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

    given = {name: value for name, value in (flags | {"config": config}).items() if value is not None}
    settings = over_config(given)
    folds = Study.from_dict({"folds": settings.pop("folds", None)}).folds
    run = sort_settings(settings, Config, Reading, Run)[2]
    paths = [path for path in (run.checkpoint, out, report) if path]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise InputError("--out, --checkpoint and --report must be different files.")
    for path, output in ((run.checkpoint, outputs.CHECKPOINT), (out, outputs.MODEL), (report, outputs.PAGE)):
        check_out(path, output, ratings, config, run.test, run.validation, run.user_features, run.item_features)
    if report:
        from mfrec.studies.report import check_report_works

        check_report_works()
    source = ratings_or_sample(ratings)
    with keeping_results_clean():
        if folds:
            result = _cross_validate(source, folds, settings, given, out)
        else:
            result = _train_once(source, settings, given, out)
    result["synthetic"] = not ratings
    if report:
        from mfrec.studies.report import report_runs

        report_runs(", ".join(ratings or ["synthetic sample"]), result.get("folds", [result]), not ratings, report)
        note(f"Wrote the report to {report}.")
    shown = {key: result.get(key) for name in METRICS for key in (name, f"{name}_se", f"{name}_std")}
    if not folds:
        shown |= {f"test_{name}": count for name, count in result["test"].items() if result["test"]["ratings"]}
        shown |= {"updates_per_second": result["updates_per_second"], "seconds": result["seconds"]["total"]}
    print_facts(result, json, shown | measure_columns(result))


def _train_once(source: "Source", settings: dict[str, Any], given: Mapping[str, Any], out: str | None) -> Result:
    from mfrec.methods import method_of
    from mfrec.training.trainer import TestedTrainer, overview

    asked, _, run = sort_settings(settings, Config, Reading, Run)
    by_default = run.test is None and run.holdout is None
    kind = TestedTrainer if by_default else mfrec.Trainer
    with method_of(asked).compiling_ahead(asked), kind(source, **given) as trainer:
        if by_default:
            which = {"time": "the newest ", "last": "each user's newest "}.get(overview(trainer).split, "")
            later = " The saved model learns them afterwards." if out else ""
            note(f"Holding out {which}{DEFAULT_HOLDOUT:.0%} of the ratings to test on.{later}")
        follow(trainer, asked, run)
        if by_default:
            # The report comes first, while the model has not seen the test ratings. Its total time includes saving.
            report, start = trainer.report(), time.perf_counter()
            _save(trainer, out)
            report["seconds"]["total"] += time.perf_counter() - start
        else:
            _save(trainer, out)
            report = trainer.report()
    _point_out_newcomers(report, overview(trainer).split)
    point_out_repeats(report)
    return report


def _save(trainer: "mfrec.Trainer", out: str | None) -> None:
    if out:
        trainer.save(out)
        note(f"Saved the model to {out}.")


def _point_out_newcomers(report: Result, split: str) -> None:
    test = report["test"]
    if split == "time" and report.get("ndcg") is not None and 2 * test["cold"] > test["ratings"]:
        note(
            f"{test['cold'] / test['ratings']:.0%} of the test pairs have a user or an item that came after training, "
            "and new users just get what is popular now. --split last measures the lists of known users."
        )


def _cross_validate(
    source: "Source", folds: int, settings: dict[str, Any], given: Mapping[str, object], out: str | None
) -> Result:
    from mfrec.studies.folds import fold_reports, open_for_folds, summarize
    from mfrec.training.idle import warn_of_idle_settings
    from mfrec.training.trainer import StudyTrainer, finished

    ratings, settings = open_for_folds(source, settings)
    asked, _, run = sort_settings(settings, Config, Reading, Run)
    warn_of_idle_settings(given, asked)
    reports, metric = [], run.metric(asked)
    for report in fold_reports(ratings, folds, settings):
        reports.append(report)
        note(f"fold {len(reports)}/{folds}: {metric} {report[metric]:.4f}")
    if out:
        with finished(StudyTrainer(ratings, **settings | {"holdout": None})) as trainer:
            trainer.save(out)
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
