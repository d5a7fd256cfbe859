"""The layouts of Netflix, Yahoo! Music and Matrix Market, each rewritten as delimited text on the same lines."""

import re
from collections.abc import Iterator
from itertools import chain

from mfrec.data.read.layout import Layout
from mfrec.data.read.roles import Need
from mfrec.data.read.text import Chunk
from mfrec.errors import InputError

# The heading of a block, the separator, and the roles of the heading's id and of the fields after it.
_BLOCKS = {
    "netflix": (re.compile(r"(?m)^(\d+):()[ \t]*$"), ",", ("item", "user", "rating", "timestamp")),
    "yahoo": (re.compile(r"(?m)^(\d+)\|(\d+)[ \t]*$"), "\t", ("user", "item", "rating")),
}


def block_format(first: str, second: str) -> str | None:
    """The block layout that starts with these two lines, if any."""
    if _BLOCKS["netflix"][0].fullmatch(first):
        return "netflix"
    return "yahoo" if _BLOCKS["yahoo"][0].fullmatch(first) and "\t" in second else None


def _flatten(chunks: Iterator[Chunk], heading: re.Pattern[str], sep: str) -> Iterator[Chunk]:
    """Start each line with the id from the heading above it. A heading may also declare its number of lines."""
    owner, declared, found, name = "", "", 0, ""

    def check_count() -> None:
        if declared and found != int(declared):
            raise InputError(f"{name}: user {owner} has {found} ratings, but {declared} are declared.")

    for chunk in chunks:
        name, parts = chunk.name, heading.split(chunk.text)
        pieces = []
        for n in range(0, len(parts), 3):
            if n:
                check_count()
                owner, declared, found = parts[n - 2], parts[n - 1], 0
            prefix = owner + sep
            lines = [prefix + line if line.strip() else "" for line in parts[n].split("\n")]
            found += len(lines) - lines.count("")
            pieces.append("\n".join(lines))
        yield chunk._replace(text="".join(pieces))
    check_count()


def read_blocks(chunks: Iterator[Chunk], form: str, need: Need) -> tuple[Iterator[Chunk], Layout]:
    heading, sep, roles = _BLOCKS[form]
    chunks = _flatten(chunks, heading, sep)
    first = next(chunks)
    width = max(first.text.lstrip("\n").partition("\n")[0].count(sep) + 1, len(need.roles))
    positions = {role: n for n, role in enumerate(roles[: 2 if need is Need.PAIRS else width])}
    return chain([first], chunks), Layout(sep, width, positions)


def matrix_market(chunk: Chunk, need: Need) -> tuple[Layout, int]:
    """The layout, and the number of entries that the file declares."""
    head = re.match(
        r"\s*%%MatrixMarket\s+matrix\s+coordinate\s+(real|double|integer|pattern)\s+general\s*\n"
        r"(?:%.*\n|\s*\n)*\s*\d+\s+\d+\s+(\d+)[ \t]*\n",
        chunk.text,
        re.IGNORECASE,
    )
    if not head:
        raise InputError(f"{chunk.name}: a Matrix Market file must be 'matrix coordinate real general', with its size.")
    rated = head[1].lower() != "pattern"
    if not rated and need is Need.RATINGS:
        raise InputError(f"{chunk.name} is a pattern, with no ratings. That needs a model of lists (--goal lists).")
    roles = {"user": 0, "item": 1} | ({"rating": 2} if rated else {})
    return Layout(" ", len(roles), roles, 1 + head[0].count("\n")), int(head[2])
