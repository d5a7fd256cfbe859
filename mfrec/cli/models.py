"""Commands that use a trained model."""

from typing import Annotated, Any

import typer

import mfrec
from mfrec.cli.options import Json, ModelPath, RatingsPaths, TableOut, with_flags
from mfrec.cli.output import check_out, flat_baselines, note, print_facts, print_rows
from mfrec.config import Reading


@with_flags(Reading)
def evaluate(
    model: ModelPath,
    ratings: RatingsPaths,
    top: Annotated[
        int | None, typer.Option(metavar="N", help="Also measure lists of N items, beside popularity.")
    ] = None,
    relevant: Annotated[
        float | None, typer.Option(metavar="X", help="In lists, count only ratings of at least this as hits.")
    ] = None,
    json: Json = False,
    **reading: Any,
) -> None:
    """Measure a model on ratings that it has not seen."""
    from mfrec.data.ratings import open_held_out

    loaded = mfrec.load(model)
    held_out = mfrec.Ratings(open_held_out(ratings, Reading(**reading), loaded.config["loss"]))
    metrics = loaded.evaluate(held_out, top, relevant=relevant)
    baselines = {"popularity": metrics.popularity or {}, "recent": metrics.recent or {}}
    shown = {f"{kind}_{name}": value for kind, own in baselines.items() for name, value in own.items()}
    print_facts(metrics.to_dict(), json, vars(metrics) | shown | flat_baselines(vars(metrics)))


@with_flags(Reading, without=["duplicates", "weights", "time_format"])
def predict(
    model: ModelPath,
    pairs: Annotated[
        list[str], typer.Argument(metavar="PAIRS", help="Files of user and item; more columns are ignored.")
    ],
    out: TableOut = None,
    **reading: Any,
) -> None:
    """Predict a rating for each user and item, in the input's order."""
    from mfrec.data.ratings import open_store
    from mfrec.data.read.roles import Need
    from mfrec.model.tables import prediction_tables

    check_out(out, model, *pairs)
    print_rows(prediction_tables(mfrec.load(model), open_store(pairs, Reading(**reading), Need.PAIRS)), out)


def export(
    model: ModelPath,
    format: Annotated[str, typer.Option(help="libmf, with an id map in FILE.ids.csv; or parquet vectors.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The file to write.")],
) -> None:
    """Write a model for LIBMF, or as vectors for a vector database."""
    from mfrec.model.export import id_map_path

    check_out(out, model)
    mfrec.load(model).export(out, format.lower())
    note(f"Wrote {out}" + (f" and {id_map_path(out)}." if format.lower() == "libmf" else "."))
