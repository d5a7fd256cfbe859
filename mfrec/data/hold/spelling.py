"""Ids that a model knows, but that another program has written in another way: 7 as 7.0, or 0114508 as 114508."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mfrec.data.hold.escapes import plain_form
from mfrec.data.hold.ids import IdMap, all_match, first_true, to_arrow, to_numpy
from mfrec.errors import InputError, warn

_WHOLE = r"^\d+(\.0+)?$"


def _without_fraction(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(names, r"^(\d+)\.0+$", r"\1")


def _padded_width(names: pa.Array) -> int:
    """The number of digits that zeros fill all these ids up to; 0 if they do not."""
    lengths = pc.min_max(pc.binary_length(names)).as_py()
    padded = lengths["min"] == lengths["max"] and first_true(pc.match_substring_regex(names, r"^0\d+$")) is not None
    return lengths["max"] * padded


def _in_style_of(names: pa.Array, known: pa.Array) -> pa.Array:
    """If all known ids are whole numbers in one style, the whole numbers among `names` get that style."""
    if all_match(known, r"^\d+\.0$"):
        return pc.replace_substring_regex(names, r"^(\d+)(\.0+)?$", r"\1.0")
    if not all_match(known, r"^\d+$"):
        return names
    numbers = _without_fraction(names)
    if width := _padded_width(known):
        numbers = pc.utf8_lpad(numbers, width, "0")
    elif len(names) > 1 and _padded_width(numbers) and all_match(known, r"^(0|[1-9]\d*)$"):
        numbers = pc.replace_substring_regex(numbers, r"^0+(\d)", r"\1")
    return pc.if_else(pc.match_substring_regex(names, _WHOLE), numbers, names)


def _keys(names: pa.Array) -> pa.Array:
    """What ids that differ only in spaces, Unicode form or a fraction of zero have in common."""
    names = names if IdMap(names).is_visible_ascii() else plain_form(names)
    return _without_fraction(names) if IdMap(names).holds_any(b".0") else names


def _repeated(names: pa.Array) -> np.ndarray:
    codes = to_numpy(names.dictionary_encode().indices, np.int32)
    return np.bincount(codes)[codes] > 1


def _mask(values: np.ndarray) -> pa.Array:
    return to_arrow(values.view(np.uint8)).cast(pa.bool_())


def as_known(ids: IdMap, known: IdMap) -> IdMap:
    """Each id that `known` lacks takes the spelling that `known` has for it, if any."""
    if ids is known or not len(known) or not (unknown := known.find(ids.names) == len(known)).any():
        return ids
    names = pc.if_else(_mask(unknown), _in_style_of(ids.names, known.names), ids.names)
    if (twice := _repeated(names)).any():
        one, other, *_ = ids.names.filter(pc.equal(names, names[int(twice.argmax())])).to_pylist()
        raise InputError(f"The ids {one!a} and {other!a} seem to be one id in two spellings. Write it in one way.")
    # Where these ratings have two ids that look alike, they stay two, as in training.
    keys = _keys(names)
    alike = known.names.take(pc.index_in(keys, value_set=_keys(known.names)))
    names = pc.if_else(_mask(unknown & ~_repeated(keys)), pc.coalesce(alike, names), names)
    if (changed := first_true(pc.not_equal(names, ids.names))) is None:
        return ids
    warn(f"Ids such as {ids.names[changed].as_py()!a} are read as the model spells them: {names[changed].as_py()!a}.")
    return IdMap(names)
