"""Flags made from the settings in config.py, and the arguments that several commands share."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Annotated, Any

import typer

import mfrec
from mfrec.cli.output import note
from mfrec.config import FIRST_NAMES, Settings, rule_of

ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="A model file.", show_default=False)]
_RATINGS_HELP = "Files of ratings, a folder of them, a prepared folder, or - for standard input."
RatingsPaths = Annotated[list[str], typer.Argument(metavar="RATINGS", help=_RATINGS_HELP, show_default=False)]
RatingsOrSample = Annotated[
    list[str] | None, typer.Argument(metavar="RATINGS", help=f"{_RATINGS_HELP} Default: a synthetic sample.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ConfigFile = Annotated[str | None, typer.Option("--config", metavar="FILE", help="YAML settings. Flags override them.")]
TableOut = Annotated[
    str | None, typer.Option("--out", metavar="FILE", help="Write CSV here, or Parquet if the name ends in .parquet.")
]


def with_flags(
    *groups: type[Settings],
    only: Collection[str] = (),
    without: Collection[str] = (),
    defaults: Collection[str] | None = None,
) -> Callable[[Any], Any]:
    """Give a command's `**settings` one flag for each field. A flag that is not given arrives as None.

    `defaults` names the flags whose help shows its default, if not all do.
    """

    def decorate(command: Any) -> Any:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for setting in (s for group in groups for s in fields(group) if s.name in (only or [s.name])):
            if setting.name in without:
                continue
            rule = rule_of(setting)
            flags = [name.replace("_", "-") for name in (setting.name, FIRST_NAMES.get(setting.name)) if name]
            names = [f"--{flag}/--no-{flag}" if rule.kind is bool else f"--{flag}" for flag in flags]
            text = f"{rule.help} One of {', '.join(rule.choices)}." if rule.choices else rule.help
            default = ("on" if setting.default else "off") if isinstance(setting.default, bool) else setting.default
            text += "" if default is None else f" Default: {default}."
            text = text if defaults is None or setting.name in defaults else text.partition(" Default:")[0]
            metavar = {int: "N", float: "X", object: "FILE", bool: None}.get(rule.kind, "TEXT")
            option = typer.Option(*names, help=text, metavar=metavar, rich_help_panel=rule.panel, show_default=False)
            annotation = Annotated[bool | None if rule.kind is bool else str | None, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
            command.__annotations__[setting.name] = annotation
        command.__signature__ = signature.replace(parameters=parameters)
        return command

    return decorate


def merged(config_file: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    from mfrec.runtime.yamlfile import over_config

    return over_config(flags | {"config": config_file})


def ratings_or_sample(paths: list[str] | None) -> Any:
    if paths:
        return paths
    from mfrec.data.synthetic import synthesize

    note("No file given: using the built-in synthetic sample.")
    return mfrec.Ratings(synthesize("sample"))
