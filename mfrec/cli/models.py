"""Commands that use a trained model."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

import mfrec
from mfrec.cli.options import Json, ModelPath, RatingsPaths, TableOut, with_flags
from mfrec.cli.output import check_out, print_facts, print_rows
from mfrec.config import Reading


@with_flags(Reading)
def evaluate(model: ModelPath, ratings: RatingsPaths, json: Json = False, **reading: Any) -> None:
    """Measure a model on ratings that it has not seen."""
    from mfrec.data.ratings import open_store

    metrics = mfrec.load(model).evaluate(mfrec.Ratings(open_store(ratings, Reading(**reading))))
    print_facts(metrics.to_dict(), json, vars(metrics))


@with_flags(Reading, without=["duplicates"])
def predict(
    model: ModelPath,
    pairs: Annotated[
        list[str], typer.Argument(metavar="PAIRS...", help="Files of user and item; more columns are ignored.")
    ],
    out: TableOut = None,
    **reading: Any,
) -> None:
    """Predict a rating for each user and item, in the input's order."""
    import pyarrow as pa

    from mfrec.data.columns import Need
    from mfrec.data.ratings import open_store
    from mfrec.model.weights import translated

    check_out(out, model, *pairs)
    weights = mfrec.load(model)._weights
    asked = open_store(pairs, Reading(**reading), Need.PAIRS)
    indices = weights.indices(asked)

    def tables() -> Iterator[pa.Table]:
        for batch in asked.batches():
            user, item, _ = translated(batch, indices)
            ids = {"user": asked.ids[0].column(batch.user), "item": asked.ids[1].column(batch.item)}
            yield pa.table({**ids, "prediction": weights.predict(user, item), "cold": ~weights.warm(user, item)})

    print_rows(tables(), out)
