"""Results as data frames, with ids in the types that they were given in."""

import contextlib
import importlib.util
from typing import Any

import numpy as np
import pyarrow as pa

from mfrec.data.hold.ids import as_column, to_arrow


def library_of(given: Any) -> str:
    """That of the given frame or column, and else pandas if it is installed."""
    library = type(given).__module__.partition(".")[0]
    if library in ("pandas", "polars", "pyarrow"):
        return library
    return "pandas" if importlib.util.find_spec("pandas") else "pyarrow"


def typed(names: pa.Array, kind: str) -> pa.Array:
    """Ids as numbers of this type, if all of them are written as such."""
    if kind not in ("", "text"):
        with contextlib.suppress(pa.ArrowException, ValueError):
            numbers = names.cast(pa.uint64() if kind == "uint64" else pa.int64())
            if numbers.cast(pa.large_string()).equals(names):
                return numbers.cast(kind)
    return names


def picked(column: Any, rows: np.ndarray) -> Any:
    """These rows of the caller's own column, in its own type."""
    if hasattr(column, "iloc") or type(column).__module__.startswith("pandas"):
        return column.array.take(rows) if column.dtype != object else column.to_numpy()[rows]
    if type(column).__module__.startswith("polars"):
        return column.gather(rows)
    return (column if isinstance(column, pa.Array | pa.ChunkedArray) else as_column(column, "id")).take(to_arrow(rows))


def as_frame(columns: dict[Any, Any], library: str) -> Any:
    if library == "pyarrow":
        return pa.table(columns)
    if library == "pandas":
        columns = {name: own.to_pandas() if isinstance(own, pa.Array) else own for name, own in columns.items()}
    return importlib.import_module(library).DataFrame(columns)
