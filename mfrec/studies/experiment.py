"""This module runs an experiment. Each run leaves one file, so a stopped experiment resumes where it left off."""

import copy
import functools
import hashlib
import inspect
import itertools
import json
import marshal
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mfrec.config import FEATURE_SETTINGS, MEASURE_SETTINGS, Config, PolicyName, Run
from mfrec.data.coo import in_memory
from mfrec.data.synthetic import synthesize
from mfrec.errors import InputError, MfrecError, warn
from mfrec.io.doubts import check_no_code, check_no_unread_events
from mfrec.io.ratings import Ratings, as_ratings, need_for, read_events, read_test_events, split_ratings
from mfrec.io.roles import ColumnFinder, Need
from mfrec.io.sources import reading_from
from mfrec.methods import method_of
from mfrec.precision.policies import Policy
from mfrec.runtime.files import PathLike, replacing
from mfrec.runtime.interrupts import interruptible
from mfrec.storage.migrations import experiment_config
from mfrec.studies import Result, tables
from mfrec.studies.differences import save_estimates
from mfrec.studies.folds import folds_of
from mfrec.studies.plan import DataSet, ExperimentPlan, read_plan
from mfrec.studies.tables import provenance
from mfrec.training.goal import goal_for
from mfrec.training.run import run_to_end
from mfrec.training.trainer import Callback, check_callback


def _splits(data: DataSet, plan: ExperimentPlan) -> Iterator[tuple[Ratings, Ratings, str]]:
    """Yield each fold's training and test ratings, and a hash of both. All variants and seeds get the same."""
    configs = list(plan.variants.values())
    needs = {need_for(config.loss): config for config in configs}
    config = needs.get(Need.RATINGS) or needs.get(Need.LISTS) or configs[0]  # the one that asks the most of the file
    extras, timed = any(map(data.run.needs_times, configs)), any(config.timed for config in configs)
    need = need_for(config.loss)
    goal = Need.ANY if len(needs) > 1 and need is Need.RATINGS else need  # then only variants for lists get the repeats
    if data.synthetic:
        ratings = Ratings(synthesize(data.synthetic))
    else:
        ratings = as_ratings(read_events(data.ratings, ColumnFinder(data.reading, need, extras)), goal)
    store = ratings._store
    check_no_code(store, f"ratings of {data.name}")
    if plan.goal_is_open and goal_for(store, "put 'goal: {}' into the experiment's settings".format) != "ratings":
        raise InputError(f"{data.name} has no ratings to predict. Put 'goal: lists' into the experiment's settings.")
    if Need.LISTS in needs:
        check_no_unread_events(store.schema)
    if Need.LISTS in needs and data.run.split != "random":
        store.check_times_were_read("give its data set 'split: random'")
    splits: Iterable[tuple[Ratings, Ratings]]
    if data.run.test:
        splits = [(ratings, as_ratings(read_test_events(data.run.test, data.reading, need, extras), goal))]
    else:
        split = method_of(needs.get(Need.LISTS, config)).split_for(store, data.run)
        if data.folds and ratings._events:
            raise InputError(f"{data.name} repeats pairs, so ratings and lists need other folds. Run them apart.")
        folds = folds_of(in_memory(store), data.folds, data.run, 0) if data.folds else ()
        splits = ((Ratings(train), Ratings(test)) for train, test in folds)
        splits = splits if data.folds else [split_ratings(ratings, data.run.holdout, 0, split)]
    del ratings, store
    for parts in splits:
        train, test = (part._store for part in parts)
        used = train.optional if Need.LISTS in needs else ("weight",) * train.schema.named_weights
        used += ("time",) * timed
        hashes = train.fingerprint + test.fingerprint + "".join(map(train.checksum, used))
        hashes += parts[0]._events.fingerprint if parts[0]._events else ""
        for path in data.feature_files:
            with reading_from(path):
                hashes += hashlib.sha256(Path(path).read_bytes()).hexdigest()
        yield *parts, hashlib.sha256(hashes.encode()).hexdigest()[:16]


def _measures(run: Run, config: Config) -> dict[str, object]:
    """Return the settings that a run takes from its data set, such as how lists are measured."""
    given = {name: getattr(run, name) for name in (*MEASURE_SETTINGS, *method_of(config).run_settings)}
    return {name: value for name, value in (given | run.features).items() if value is not None and value is not False}


def _finished(path: Path) -> Result | None:
    try:
        result = json.loads(path.read_bytes())
        return result | {"config": experiment_config(result["config"])} if result["status"] == "done" else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _trait(value: Any, module: str, callers: tuple[object, ...] = ()) -> object:
    """Return a value in a form whose repr is the same in every process.

    A function of the policy's own module gives its code and the variables that it names. Others give their names.
    """
    value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    if not inspect.isfunction(value):
        return value
    if value.__module__ != module or value in callers:
        return value.__qualname__
    named = {name: own for scope in inspect.getclosurevars(value)[:2] for name, own in scope.items()}
    variables = [(name, _trait(named[name], module, (*callers, value))) for name in sorted(named)]
    return marshal.dumps(value.__code__, 2), value.__defaults__, variables


def _traits(policy: object) -> Iterator[object]:
    """Yield what a user's policy depends on: its attributes, its code, and the variables that the code names."""
    yield None if isinstance(policy, type) else getattr(policy, "__dict__", None)
    for kind in (policy if isinstance(policy, type) else type(policy)).__mro__:
        for name, member in vars(kind).items() if kind not in Policy.__mro__ else ():
            if inspect.isfunction(member) or not name.startswith("__"):
                yield name, _trait(member, kind.__module__)


def _identity(data_hash: str, settings: dict[str, object]) -> str:
    """Name a run by its data and its settings, so that a renamed variant keeps its runs, and an edited one does not.

    The hash of the data covers the files of features. Their paths vary with the working folder, so they do not count.
    """
    settings = settings | {name: True for name in FEATURE_SETTINGS[:2] if settings.get(name)}
    given: list[object] = [*sorted((key, value) for key, value in settings.items() if value is not None)]
    given += _traits(precision.policy) if isinstance(precision := settings["precision"], PolicyName) else ()
    with np.printoptions(threshold=sys.maxsize):
        return hashlib.sha256(repr((data_hash, given)).encode()).hexdigest()[:16]


def _run(train: Ratings, test: Ratings, settings: dict[str, object], tell: Callback, by_user: Path) -> Result:
    try:
        report, estimates, _ = run_to_end(train, settings | {"test": test}, lambda _: nullcontext(tell))
    except (MfrecError, MemoryError) as error:
        return {"status": "failed", "error": str(error) or "Out of memory.", "config": settings, **provenance(None)}
    save_estimates(estimates, by_user)
    return {"status": "done", "error": None, **report, **provenance(report["backend"])}


def _results(plan: ExperimentPlan, folder: Path, callback: Callback | None) -> Iterator[tuple[Result, bool]]:
    """Yield each run's result, and whether it was kept from an earlier call."""
    varying = plan.varying()

    def tell(labels: Result, record: Result) -> None:
        if callback:
            callback(labels | copy.deepcopy(record))

    for data in plan.data:
        for fold, (train, test, data_hash) in enumerate(_splits(data, plan), 1):
            # The variants take turns, so that a slow spell of the machine falls on all of them alike.
            for seed, (variant, config) in itertools.product(plan.seeds, plan.variants.items()):
                settings = replace(config, seed=seed).to_dict() | _measures(data.run, config)
                settings |= {"split": data.run.split or "random"} if data.folds else {}
                name = _identity(data_hash, settings)
                path, by_user = folder / f"runs/{name}.json", folder / f"users/{name}.npz"
                labels = {"dataset": data.name, "variant": variant, "seed": seed}
                labels |= {"fold": fold} if data.folds else {}
                kept = _finished(path) if by_user.exists() or not plan.baseline else None
                result = kept or _run(train, test, settings, functools.partial(tell, labels), by_user)
                result |= labels | {"synthetic": bool(data.synthetic), "data_hash": data_hash}
                if not kept:
                    with replacing(path) as temporary:
                        temporary.write_text(json.dumps(result), encoding="utf-8")
                varied = {f"config.{name}": result["config"].get(name) for name in varying}
                yield result | {"varied": varied, "by_user": by_user, "baseline": plan.baseline}, bool(kept)


def _prepare(plan: ExperimentPlan, file: str, folder: Path) -> bool:
    """Refuse missing inputs and unusable outputs before any run. Return whether the report can be drawn."""
    tables.check_outputs(folder, [file, *plan.inputs()])
    try:
        for name in ("runs", "users"):
            (folder / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    for path in (path for data in plan.data for path in data.rating_files if not os.path.exists(path)):
        raise InputError(f"Cannot read {path}: there is no such file.")
    try:
        tables.check_report_works()
    except InputError as error:
        warn(f"There will be tables only. {error} Then run this again; finished runs are kept.")
        return False
    return True


def carry_out(
    plan: ExperimentPlan, file: str, folder: Path, note: Callable[[str], object], callback: Callback | None = None
) -> tables.Table:
    """Make the runs that the folder lacks, write the tables and the report, and return the summary."""
    with_page, results, next_write = _prepare(plan, file, folder), [], 0.0
    try:
        for result, kept in _results(plan, folder, callback):
            results.append(result)
            metric = "ndcg" if result.get("ndcg") is not None else "rmse"
            outcome = f"failed: {result['error']}" if result["error"] else f"{metric} {result[metric]:.4f}"
            outcome += ", nothing promoted" * tables.promoted_nothing(result) + " (kept from before)" * kept
            note(f"{len(results)}/{plan.runs} {result['dataset']}, {tables.run_label(result)}: {outcome}")
            # A killed process cannot write its tables, so they are rewritten between runs, in at most 5% of the time.
            if not kept and (start := time.monotonic()) >= next_write:
                try:
                    tables.write_all(results, folder)
                    next_write = start + 20 * (time.monotonic() - start)
                except MfrecError as error:  # as on Windows, while a spreadsheet has one of them open
                    warn(f"{error} The tables will be written at the end.")
                    next_write = math.inf
    finally:
        tables.write_all(results, folder)
    if with_page:
        from mfrec.studies.report import write_report

        write_report(plan.name, results, folder / "report.html", folder / "figures")
    note(f"Wrote {folder / 'report.html'}, with its tables and figures." if with_page else f"Wrote tables to {folder}.")
    return tables.summary_table(results)


def check_none_failed(summary: tables.Table) -> None:
    if failed := sum(row["failed"] for row in summary):
        total = failed + sum(row["runs"] for row in summary)
        raise MfrecError(f"{failed} of {total} runs failed; results.csv says why. The same command tries them again.")


@interruptible
def experiment(
    file: PathLike,
    out: PathLike = "results",
    *,
    policies: Mapping[str, type[Policy] | Policy] | None = None,
    callback: Callback | None = None,
) -> list[dict[str, Any]]:
    """What `mfrec experiment` does. It returns the rows of summary.csv.

    file: the YAML file of data sets, variants and seeds.
    out: the folder for the results. Runs that are already in it are kept.
    policies: rules of your own, by the names that the file gives as `precision`.
    callback: a function that is called with each epoch's record, which also has the dataset, variant and seed.
    """
    check_callback(callback)
    for policy in policies.values() if isinstance(policies, Mapping) else [None] * bool(policies):
        if not issubclass(policy if isinstance(policy, type) else type(policy), Policy):
            raise InputError("policies must be a dict of names and subclasses of mfrec.Policy.")
    plan = read_plan(os.fspath(file), policies=policies)
    summary = carry_out(plan, os.fspath(file), Path(out), lambda _: None, callback)
    check_none_failed(summary)
    return summary
