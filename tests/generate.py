"""Write what is derived from the settings and the commands. test_docs.py checks that it is up to date.

python -m tests.generate
"""

from mfrec.config import UPDATE_SETTINGS, Config, Reading, Run
from mfrec.signatures import meaning_of, settings_in, type_of
from tests.helpers import ROOT

KEYWORDS_HEAD = '''"""The settings as keyword arguments, for editors and type checkers.

`python -m tests.generate` writes this file from config.py, which is the place to edit.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict

Table: TypeAlias = Any  # a path, a list of paths, a data frame, or Ratings
Columns: TypeAlias = str | Sequence[str] | Mapping[str, str]
'''


def typed_dict(name, base, settings):
    lines = (f'    {key}: {type_of(own)} | None\n    """{meaning_of(own)}"""\n' for key, own in settings.items())
    return f"\n\nclass {name}({base}, total=False):\n" + "".join(lines)


def keywords():
    return (
        KEYWORDS_HEAD
        + "\n# fmt: off\n"
        + typed_dict("ReadingSettings", "TypedDict", settings_in([Reading]))[2:]
        + typed_dict("UpdateSettings", "ReadingSettings", settings_in([Config], UPDATE_SETTINGS))
        + typed_dict("TrainSettings", "ReadingSettings", settings_in([Config, Run]))
    )


def generated():
    """Each file with the text that it should have."""
    return {ROOT / "mfrec/keywords.py": keywords()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
