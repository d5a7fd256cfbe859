"""Flags made from the settings in config.py, and the arguments that several commands share."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

import mfrec
from mfrec.cli.output import note
from mfrec.config import Settings, rule_of
from mfrec.errors import speaking_flags

Command = Callable[..., None]
Flag = str | bool | None  # the value of a setting's flag, which is None if the flag is not given


def argument(metavar: str, help: str) -> object:
    return typer.Argument(metavar=metavar, help=help)


def option(metavar: str | None, help: str, *names: str) -> object:
    return typer.Option(*names, metavar=metavar, help=help)


ModelPath = Annotated[str, argument("MODEL", "A model file.")]
_RATINGS_HELP = "Files of ratings, a folder of them, a prepared folder, or - for standard input."
RatingsPaths = Annotated[list[str], argument("RATINGS", _RATINGS_HELP)]
RatingsOrSample = Annotated[list[str] | None, argument("RATINGS", f"{_RATINGS_HELP} Default: a synthetic sample.")]
Json = Annotated[bool, option(None, "Print one JSON object.", "--json")]
Scoring = Annotated[str, option("TEXT", "Where to score the items: cpu or cuda.")]
ConfigFile = Annotated[str | None, option("FILE", "YAML settings. Flags override them.")]
CatalogueFile = Annotated[
    str | None, option("FILE", "A table of items with any of the columns available, category and boost.")
]
TableOut = Annotated[str | None, option("FILE", "Write CSV here, or Parquet if the name ends in .parquet.")]


def _annotation(setting: Field[object], with_default: bool, leading: bool) -> object:
    """The annotation from which typer makes a flag."""
    rule, flag = rule_of(setting), setting.name.replace("_", "-")
    with speaking_flags():
        text = f"{rule.help} One of {', '.join(rule.choices)}." if rule.choices else str(rule.help)
    default = ("on" if setting.default else "off") if isinstance(setting.default, bool) else setting.default
    text += "" if default is None else f" Default: {default}."
    info = typer.Option(
        f"--{flag}/--no-{flag}" if rule.kind is bool else f"--{flag}",
        help=text if with_default else text.partition(" Default:")[0],
        metavar={int: "N", float: "X", object: "FILE", bool: None}.get(rule.kind, "TEXT"),
        rich_help_panel=None if leading else rule.panel,
        show_default=False,
    )
    return Annotated[bool | None if rule.kind is bool else str | None, info]


def with_flags(
    *groups: type[Settings],
    only: Collection[str] = (),
    without: Collection[str] = (),
    defaults: Collection[str] | None = None,
    leading: Sequence[str] = (),
) -> Callable[[Command], Command]:
    """Give a command's `**` parameter one flag for each field.

    `defaults` names the flags whose help shows its default, if not all do. The help starts with those in `leading`.
    """

    def decorate(command: Any) -> Command:
        signature = inspect.signature(command)
        # Typer passes all parameters by name, so they may come in any order.
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [p.replace(kind=keyword) for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for setting in (setting for group in groups for setting in fields(group)):
            if (name := setting.name) in (only or [name]) and name not in without:
                annotation = _annotation(setting, defaults is None or name in defaults, name in leading)
                command.__annotations__[name] = annotation
                parameters.append(inspect.Parameter(name, keyword, default=None, annotation=annotation))
        parameters.sort(key=lambda p: leading.index(p.name) if p.name in leading else len(leading))
        command.__signature__ = signature.replace(parameters=parameters)
        return command

    return decorate


def ratings_or_sample(paths: list[str] | None) -> "list[str] | mfrec.Ratings":
    if paths:
        return paths
    from mfrec.data.synthetic import synthesize

    note("No file given: using the built-in synthetic sample.")
    return mfrec.Ratings(synthesize("sample"))


def load_on(path: str, backend: str) -> "mfrec.Model":
    return mfrec.load(path, backend=backend)  # type: ignore[arg-type]  # load checks the name
