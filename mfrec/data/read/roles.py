"""Which column holds the user, the item, the rating and the time."""

import re
from collections.abc import Sequence
from enum import Enum

from mfrec.errors import InputError

ROLES = ("user", "item", "rating", "timestamp")
Roles = dict[str, int]


class Need(Enum):
    """What the caller wants of a file."""

    RATINGS = "ratings"
    EVENTS = "events"  # clicks or purchases: without a rating column, every rating is 1
    PAIRS = "pairs"  # only the ids

    @property
    def roles(self) -> tuple[str, ...]:
        return ROLES[:3] if self is Need.RATINGS else ROLES[:2]


def _id_names(nouns: str, short: str) -> list[set[str]]:
    suffixes = (("id", "ids", "no", "number", "code", "key", "idx"), ("", "s"), ("name", "title"))
    ranks = [{noun + suffix for noun in nouns.split() for suffix in rank} for rank in suffixes]
    ranks[0] |= set(short.split())
    return ranks


_ITEMS = (
    "item movie film product book song track anime game business joke recipe article video show app beer wine listing "
    "restaurant place course hotel content news post"
)
_USERS = (
    "user customer cust reviewer member client account visitor reader listener shopper buyer profile person rater "
    "viewer player subscriber student guest"
)
# Header names for each role. Where a file has several, the earlier set wins: movie_id over title.
_NAMES = {
    "user": [*_id_names(_USERS, "uid"), {"u"}],
    "item": [
        *_id_names(_ITEMS, "iid asin isbn sku stockcode"),
        *_id_names("artist album work", "isbn13 isbn10 parentasin imdbid"),
        {"title", "i"},
    ],
    "rating": [
        {"rating", "ratings"},
        {noun + word for noun in [*_ITEMS.split(), *_USERS.split(), "star", "review", "my", "your", "overall"]
         for word in ("rating", "score")} | {"stars", "overall", "ratingvalue", "reviewoverall"},
        {"score", "rate", "grade", "vote", "preference", "r"},
        {"value", "weight", "plays", "playcount", "listens", "listencount", "count", "quantity"},
    ],
    "title": [{"title", "name"}, {noun + word for noun in _ITEMS.split() for word in ("title", "name")}],
    "timestamp": [
        {"timestamp", "unixreviewtime", "unixtime", "unixtimestamp", "ts"},
        {"datetime", "ratedat", "daterated", "ratingdate", "reviewdate", "createdat", "eventtime"},
        {"date"},
        {"time", "reviewtime", "orderdate", "purchasedate", "invoicedate"},
    ],
}  # fmt: skip


def _plain(name: str) -> str:
    """Without letter case, spacing, punctuation, a unit in brackets or a type such as ':token'."""
    return re.sub(r"\(.*\)|:(token|float)\w*|[\W_]", "", name.lower())


def _candidates(header: Sequence[str], role: str) -> list[int]:
    names = [_plain(name) for name in header]
    return next((hits for rank in _NAMES[role] if (hits := [n for n, name in enumerate(names) if name in rank])), [])


def find_column(header: Sequence[str], role: str) -> int | None:
    return next(iter(_candidates(header, role)), None)


class ColumnFinder:
    """The `columns` option, and the usual header names where it is silent."""

    def __init__(self, option: str | None, need: Need) -> None:
        self.need = need
        self.positions: Roles = {}
        self.names: dict[str, str] = {}
        words = [word.strip() for word in option.split(",")] if option else []
        roles = [{"time": "timestamp"}.get(word.lower(), word.lower()) for word in words]
        if all(role in (*ROLES, "_", "-", "") for role in roles):
            self.positions = {role: n for n, role in enumerate(roles) if role in ROLES}
            valid = not words or (set(need.roles) <= set(self.positions) and all(roles.count(r) < 2 for r in ROLES))
        else:
            pairs = [
                word.partition("=")[::2] if "=" in word else (role, word)
                for role, word in zip(ROLES, words, strict=False)
            ]
            self.names = {role.strip().lower(): name.strip() for role, name in pairs}
            valid = set(self.names) <= set(ROLES) and len(set(self.names.values())) == len(words)
        if not valid:
            raise InputError(
                f"--columns {option} must give each of {', '.join(need.roles)} once: as roles in file order "
                "(item,user,_,rating,timestamp) or as header names (user=who,item=what,rating=stars)."
            )

    def _matches(self, header: Sequence[str]) -> dict[str, list[int]]:
        named = {
            role: [n for n, name in enumerate(header) if name.strip() == wanted]
            or [n for n, name in enumerate(header) if _plain(name) == (_plain(wanted) or None)]
            for role, wanted in self.names.items()
        }
        taken = {n for hits in named.values() for n in hits}
        free = ["" if n in taken else name for n, name in enumerate(header)]
        return {role: named[role] if role in named else _candidates(free, role) for role in ROLES}

    def is_header(self, fields: Sequence[str]) -> bool:
        """It takes two known names, because a row of data may well have a user called 'user'."""
        return sum(map(bool, self._matches(fields).values())) >= 2

    def disagrees(self, header: Sequence[str], roles: Roles) -> bool:
        return any(hits and role in roles and roles[role] not in hits for role, hits in self._matches(header).items())

    def in_header(self, header: Sequence[str], where: str) -> Roles:
        if self.positions:
            return self.by_position(len(header), where)
        matches = self._matches(header)
        listing = ", ".join(name.strip() for name in header)[:300]
        advice = "Name the columns, as in --columns user=NAME,item=NAME,rating=NAME."
        if self.need is Need.PAIRS:
            matches = {role: matches[role] for role in ROLES[:2]}
        for role, hits in matches.items():
            if len(hits) > 1 and role != "timestamp":
                raise InputError(
                    f"{where}: both '{header[hits[0]]}' and '{header[hits[1]]}' may be the {role}. {advice}"
                )
            if not hits and role in self.names:
                raise InputError(f"{where}: there is no column '{self.names[role]}'. The columns are: {listing}.")
        roles = {role: hits[0] for role, hits in matches.items() if hits}
        if missing := [role for role in self.need.roles if role not in roles]:
            ranking = " For clicks or purchases, use --loss softmax." if missing == ["rating"] else ""
            raise InputError(f"{where}: no {' or '.join(missing)} column among: {listing}. {advice}{ranking}")
        return roles

    def by_position(self, width: int, where: str) -> Roles:
        if self.names:
            raise InputError(f"{where}: no header has the names in --columns ({', '.join(self.names.values())}).")
        if self.positions and max(self.positions.values()) >= width:
            raise InputError(f"{where}: --columns lists more columns than the {width} that are there.")
        if width < len(self.need.roles):
            raise InputError(
                f"{where}: field {width + 1} ({ROLES[width]}) is missing. Check --sep and --columns"
                + ("; for clicks or purchases, use --loss softmax." if width == 2 else ".")
            )
        roles = self.positions or {role: n for n, role in enumerate(ROLES[:width])}
        return {role: n for role, n in roles.items() if self.need is not Need.PAIRS or role in ROLES[:2]}
