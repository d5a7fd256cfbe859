"""Commands that list items."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mfrec
from mfrec.cli.options import ModelPath, TableOut, with_flags
from mfrec.cli.output import check_out, note, print_rows
from mfrec.config import Ranking, Reading, sort_settings
from mfrec.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from mfrec.model.topn import Lists

Titles = Annotated[str | None, typer.Option(metavar="FILE", help="Item ids and their titles, to show beside the ids.")]
Candidates = Annotated[str | None, typer.Option(metavar="FILE", help="List only these items, one id a line.")]
Exclude = Annotated[str | None, typer.Option(metavar="FILE", help="Never list these items, one id a line.")]


@with_flags(Ranking, Reading)
def recommend(
    model: ModelPath,
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="ID")] = None,
    user: Annotated[
        list[str] | None, typer.Option(metavar="ID...", help="Recommend for these users, separated by spaces.")
    ] = None,
    everyone: Annotated[bool, typer.Option("--all", help="Recommend for every user of the model.")] = False,
    ratings: Annotated[
        str | None, typer.Option(metavar="FILE", help="Recommend for new users, from their ratings.")
    ] = None,
    titles: Titles = None,
    candidates: Candidates = None,
    exclude: Exclude = None,
    out: TableOut = None,
    **settings: Any,
) -> None:
    """List the best items that each user has not seen."""
    import numpy as np

    from mfrec.data.ids import encode
    from mfrec.data.ratings import need_for, open_store

    if bool(user) + everyone + bool(ratings) != 1 or (more and not user):
        raise InputError("Say for whom, with exactly one of --user ID..., --all and --ratings FILE.")
    options, reading = sort_settings(settings, Ranking, Reading)
    check_out(out, model, ratings, titles, candidates, exclude)
    loaded = mfrec.load(model)
    names = loaded._weights.users.ids.names
    if ratings:
        store = open_store(ratings, reading, need_for(loaded.config["loss"]))
        loaded, names = loaded.fold_in(mfrec.Ratings(store)), store.ids[0].names
    elif user:
        names = encode([*user, *(more or ())], "user").names
    known = loaded._weights.users.ids
    users = known.find(names)
    cold = users == len(known)
    if cold.any():
        example = names[int(np.argmax(cold))].as_py()
        note(f"{cold.sum():,} unknown user(s), such as {example!r}, get popular items; the column 'cold' marks them.")
    lists = loaded._ranker.recommend(users, options, _barriers(loaded, options, reading, candidates, exclude))
    print_rows(_tables(loaded, ("user", "item"), names, lists, _titles(loaded, titles, reading), cold), out)


@with_flags(Ranking, Reading, only=["top", "min_ratings", "encoding"])
def similar(
    model: ModelPath,
    item: Annotated[list[str], typer.Option(metavar="ID...", help="Find items like these.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="ID")] = None,
    titles: Titles = None,
    candidates: Candidates = None,
    exclude: Exclude = None,
    out: TableOut = None,
    **settings: Any,
) -> None:
    """List the items nearest to an item, by the cosine of their factors."""
    options, reading = sort_settings(settings, Ranking, Reading)
    check_out(out, model, titles, candidates, exclude)
    loaded = mfrec.load(model)
    items = loaded._known_items([*item, *(more or ())])
    lists = loaded._ranker.similar(items, options, _barriers(loaded, options, reading, candidates, exclude))
    names = loaded._weights.items.ids.take(items).names
    print_rows(_tables(loaded, ("item", "similar"), names, lists, _titles(loaded, titles, reading)), out)


def _barriers(model: "mfrec.Model", options: Ranking, reading: Reading, *paths: str | None) -> "np.ndarray":
    from mfrec.data.readers.catalog import read_catalog

    return model._ranker.barriers(
        options, *(path and list(read_catalog(path, reading.encoding, False)) for path in paths)
    )


def _titles(model: "mfrec.Model", path: str | None, reading: Reading) -> "pa.Array | None":
    import pyarrow as pa

    from mfrec.data.readers.catalog import read_catalog

    if path is None:
        return None
    catalog = read_catalog(path, reading.encoding, True)
    titles = [catalog.get(item, "") for item in model.item_ids]
    if not any(titles):
        note(f"warning: {path} has no title for any item of the model, whose ids are such as {model.item_ids[0]!r}.")
    return pa.array(titles, pa.large_string())


def _tables(
    model: "mfrec.Model",
    headings: tuple[str, str],
    names: "pa.Array",
    batches: Iterable["Lists"],
    titles: "pa.Array | None",
    cold: "np.ndarray | None" = None,
) -> Iterator["pa.Table"]:
    import numpy as np
    import pyarrow as pa

    from mfrec.data.ids import IdMap

    for lists in batches:
        row, rank = np.nonzero(lists.items >= 0)
        query, item = row + lists.rows.start, lists.items[row, rank]
        columns = {
            headings[0]: IdMap(names).column(query),
            "rank": rank + 1,
            headings[1]: model._weights.items.ids.column(item),
            "score": lists.scores[row, rank],
        }
        columns |= {} if titles is None else {"title": IdMap(titles).column(item)}
        yield pa.table(columns | ({"cold": cold[query]} if cold is not None and cold.any() else {}))
