"""Files with one item a line: titles, candidates, exclusions."""

from collections import Counter
from itertools import islice

from mfrec.data.read.layout import SEPARATORS, normalize, records
from mfrec.data.read.roles import find_column
from mfrec.data.read.text import read_chunks
from mfrec.errors import InputError


def read_catalog(path: str, encoding: str, titled: bool) -> dict[str, str]:
    """Item id -> title, from the first two columns or those that a header names. Unless `titled`, one will do."""
    try:
        with open(path, "rb") as file:
            text = "".join(chunk.text for chunk in read_chunks(file, path, encoding))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    def splits(sep: str) -> bool:
        widths = Counter(len(row.fields) > 1 for row in islice(records(*normalize(text[:100_000], sep)), 50))
        return widths[True] > 4 * widths[False]

    sep = next((sep for sep in SEPARATORS if sep != " " and splits(sep)), "\t")
    rows = list(records(*normalize(text, sep), strict=sep in ",;"))
    header = rows[0].fields if rows else []
    item, title = find_column(header, "item"), find_column(header, "title")
    if titled and title is None and find_column(header, "user") is not None:
        raise InputError(f"{path} holds ratings, not titles. Give a file of item ids and their titles.")
    if item is not None or title is not None:
        rows = rows[1:]
    item = 0 if item is None or item == title else item
    title = (int(item == 0) if title is None else title) if titled else item
    for line, fields in rows:
        if len(fields) <= max(item, title):
            raise InputError(
                f"{path}, line {line + 1}: expected an item id{' and its title' * titled}; check any quotes."
            )
    return {fields[item]: fields[title] for _, fields in rows}
