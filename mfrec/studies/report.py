"""One self-contained HTML page of results."""

import base64
from pathlib import Path

from mfrec.config import BASELINE_PRECISIONS
from mfrec.errors import require
from mfrec.runtime.files import PathLike, replacing
from mfrec.runtime.outputs import PAGE
from mfrec.studies import Result
from mfrec.studies.experiment import provenance
from mfrec.studies.tables import by_variant, run_label, run_table, summary_table

# key: heading, divisor, format
_COLUMNS = {
    "rmse": ("RMSE", 1, ".4f"),
    "rmse_std": ("± over seeds", 1, ".4f"),
    "rmse_se": ("± over users", 1, ".4f"),
    "mean_rmse": ("Mean alone", 1, ".4f"),
    "biases_rmse": ("Biases alone", 1, ".4f"),
    "mae": ("MAE", 1, ".4f"),
    "log_loss": ("Log loss", 1, ".4f"),
    "auc": ("AUC", 1, ".4f"),
    "accuracy": ("Accuracy", 1, ".4f"),
    "ndcg": ("NDCG@{top}", 1, ".4f"),
    "ndcg_se": ("± over users", 1, ".4f"),
    "ndcg_with_seen": ("With seen items", 1, ".4f"),
    "ndcg_without_seen": ("Without", 1, ".4f"),
    "popular_ndcg": ("Popular", 1, ".4f"),
    "recent_ndcg": ("Popular now", 1, ".4f"),
    "own_items_ndcg": ("Own items", 1, ".4f"),
    "recall": ("Recall", 1, ".4f"),
    "precision": ("Precision", 1, ".4f"),
    "mrr": ("MRR", 1, ".4f"),
    "hit_rate": ("Hit rate", 1, ".4f"),
    "mean_popularity": ("Mean popularity", 1, ",.0f"),
    "coverage": ("Coverage", 1, ".1%"),
    "train_seconds": ("Training, s", 1, ".2f"),
    "updates_per_second": ("Million updates/s", 1e6, ",.1f"),
    "factor_bytes": ("Factors, MB", 1e6, ",.1f"),
    "fp32_share": ("Rows in fp32", 1, ".0%"),
    "runs": ("Runs", 1, "d"),
}
_BY_SEED = ("factor_bytes", "fp32_share")


def check_report_works() -> None:
    for module in ("jinja2", "matplotlib"):
        require(module, "report", "The report")


def _section(number: int, name: str, results: list[Result], figures: Path | None) -> dict[str, object]:
    from mfrec.studies.figures import pictures

    done = [result for result in results if result["status"] == "done"]
    variants = {variant: runs for (_, variant), runs in by_variant(done).items()}
    shown = list(pictures(variants)) if variants else []
    for picture in shown if figures else ():
        with replacing(Path(figures or "", f"{number}-{picture.name}.svg"), PAGE) as temporary:
            temporary.write_bytes(picture.svg)
    rows, top = summary_table(results), next((result["top"] for result in done if result.get("top")), None)
    keys = [key for key in _COLUMNS if any(row[key] is not None for row in rows)]

    def cell(key: str, value: float | None) -> str:
        _, divisor, form = _COLUMNS[key]
        return "" if value is None else format(value / divisor if divisor > 1 else value, form)

    def summed_up(row: Result, key: str) -> str:
        """These two jump with a promotion, so a median would hide the seeds that disagree."""
        each = [cell(key, run[key]) for run in run_table(variants.get(row["variant"], [])) if key in _BY_SEED]
        return ", ".join(each) if len(set(each)) > 1 else cell(key, row[key])

    runs = [run for of_variant in variants.values() for run in of_variant]
    run_rows = run_table(runs)
    run_keys = [key for key in keys if runs and key in run_rows[0]]
    return {
        "name": name,
        "first": (done or results)[0],
        "headings": [_COLUMNS[key][0].format(top=top) for key in keys],
        "rows": [(row["variant"], [summed_up(row, key) for key in keys]) for row in rows],
        "run_headings": [_COLUMNS[key][0].format(top=top) for key in run_keys],
        "runs": [
            (run_label(run), [cell(key, row[key]) for key in run_keys]) for run, row in zip(runs, run_rows, strict=True)
        ],
        "emulated": any(result["config"]["precision"] in BASELINE_PRECISIONS for result in done),
        "failed": [result for result in results if result["status"] != "done"],
        "figures": [(picture.caption, base64.b64encode(picture.svg).decode()) for picture in shown],
        "variants": variants,
    }


def write_report(title: str, results: list[Result], path: PathLike, figures: Path | None = None) -> None:
    """With `figures`, each figure is also written into that folder."""
    import jinja2

    if figures:
        figures.mkdir(exist_ok=True)
    sections = [
        _section(number, name, [result for result in results if result["dataset"] == name], figures)
        for number, name in enumerate(dict.fromkeys(result["dataset"] for result in results), 1)
    ]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    with replacing(path, PAGE) as temporary:
        page = templates.get_template("report.html").render(title=title, sections=sections)
        temporary.write_text(page, encoding="utf-8", errors="backslashreplace")


def report_runs(name: str, reports: list[Result], synthetic: bool, path: PathLike) -> None:
    """The page of `mfrec train`: one run, or one for each fold."""
    labels = {"dataset": name, "variant": reports[0]["config"]["precision"], "status": "done", "synthetic": synthetic}
    folds = [{"fold": n + 1} if len(reports) > 1 else {} for n in range(len(reports))]
    runs = [labels | report | provenance(report["backend"]) | fold for report, fold in zip(reports, folds, strict=True)]
    write_report("mfrec train", runs, path)
