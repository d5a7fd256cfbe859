"""`run` takes a run through all its stages, for the command line and the studies. `Trainer` takes them singly."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from mfrec.api.model import Model, derived, weights_of
from mfrec.io.ratings import Ratings, Source
from mfrec.methods.loop import Record
from mfrec.model.evaluation.evaluator import Evaluator
from mfrec.model.evaluation.metrics import Estimates, Metrics, baselines_of, warn_if_worse_than_mean, with_baselines
from mfrec.runtime.clock import Clock
from mfrec.runtime.host import check_memory, peak_memory, restart_peak, using_threads
from mfrec.runtime.interrupts import interruptible
from mfrec.runtime.progress import announce
from mfrec.training.fit import Fit
from mfrec.training.goal import Request, choose_goal, read
from mfrec.training.split import Split, split

Report = dict[str, Any]  # the object that `mfrec train --json` prints
# Given a run that is about to train, this opens a display, and gives the function that shows each epoch's record.
Progress = Callable[[Fit], AbstractContextManager[Callable[[Record], object]]]


class Findings(NamedTuple):
    report: Report
    estimates: Estimates  # each test user's part in the report's figures, by which runs are compared
    parts: Split


def _silent(_: Fit) -> AbstractContextManager[Callable[[Record], object]]:
    return nullcontext(lambda _: None)


@interruptible
def run(
    source: Source,
    request: Request,
    save: Callable[[Model], None] | None = None,
    progress: Progress = _silent,
    test_by_default: bool = False,
) -> Findings:
    """Read, choose the goal, split, fit, evaluate, refit on the holdout, and save."""
    clock = Clock()
    with clock.phase("read"):
        events = read(source, request)
        request = choose_goal(events, request)
    parts = split(events, request, clock, test_by_default)
    del events  # the parts have all ratings
    with Fit(parts, request, clock) as fit:
        with progress(fit) as show:
            while record := fit.next_epoch():
                fit.save_checkpoint()
                show(record)
        if parts.test_is_set_aside:  # the report must come first, while the model has not learnt the test ratings
            findings = evaluate(fit, fit.model_to_evaluate())
            if save:
                save(fit.final_model())
            seconds = findings.report["seconds"] | {"total": clock.seconds()["total"]}
            return findings._replace(report=findings.report | {"seconds": seconds, "peak_bytes": peak_memory()})
        model = fit.final_model()
        if save:
            save(model)
        return evaluate(fit, model)


def in_host_memory(model: Model) -> Model:
    """Return the model with its factors in this process, fetching them from a cluster if they are there."""
    if not (weights := weights_of(model)).tiled:
        return model
    check_memory(sum(side.factors.nbytes for side in weights.sides), "Trainer.save writes it from the cluster.")
    return derived(model, weights.gathered(), model.history)


def evaluate(fit: Fit, model: Model) -> Findings:
    """Measure the model on the test ratings. The report also has the run's timings, settings and history."""
    loop, test = fit.loop, fit.parts.held.get("test")
    weights = weights_of(in_host_memory(model) if fit.ranks else model)
    if fit.ranks and test is not None:
        announce("Measuring the lists")
    with fit.clock.phase("evaluate"), using_threads(fit.request.threads):
        evaluator = Evaluator(weights, loop.config, loop.backend.name)
        metrics = Metrics() if test is None else evaluator.measure(test, fit.request.run)
        metrics = with_baselines(metrics, fit.baselines) if fit.baselines else metrics
    warn_if_worse_than_mean(metrics)
    training = sum(record["seconds"] for record in loop.history)
    report = {
        **metrics.to_dict(),
        "baselines": baselines_of(metrics) | (metrics.baselines or {}) or None,
        "data": fit.parts.unclipped.describe(),
        "seconds": fit.clock.seconds(),
        "updates_per_second": len(loop.job.ratings) * loop.epochs_done / training if training else None,
        "factor_bytes": loop.history[-1]["factor_bytes"] if loop.history else None,
        "peak_bytes": peak_memory(),
        "kept_epoch": loop.kept_epoch,
        "backend": loop.backend.name,
        "device": loop.backend.device,
        "config": fit.config.to_dict(),
        "history": copy.deepcopy(loop.history),
    }
    return Findings(report, evaluator.estimates, fit.parts)


def run_to_end(ratings: Ratings, settings: dict[str, Any], progress: Progress = _silent) -> Findings:
    """Carry out one of a study's runs. It does not warn of idle settings, since the study has done so."""
    has_own_peak, findings = restart_peak(), run(ratings, Request.of(settings), None, progress)
    return findings if has_own_peak else findings._replace(report=findings.report | {"peak_bytes": None})
