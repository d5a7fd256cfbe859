"""The manual's `sh` and `python` examples run as written. `bash` ones need a fresh machine, a GPU or a cluster."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import mfrec
from tests import support_table
from tests.helpers import ONE_CLUSTER, ROOT, spawn

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_shell(block, cli):
    if "--backend ray" in block:
        pytest.importorskip("ray")
    for part in filter(str.strip, re.split(r"(?m)^(mfrec .*)\n", block)):
        if part == "mfrec fetch ml-latest-small":  # tests download nothing
            Path("data/ml-latest-small").mkdir()
            shutil.copy("data/sample.csv", "data/ml-latest-small/ratings.csv")
            shutil.copy("data/sample-titles.csv", "data/ml-latest-small/movies.csv")
        elif part.startswith("mfrec "):
            cli(*shlex.split(part)[1:])
        else:
            assert spawn("sh", "-ec", part).returncode == 0


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[ONE_CLUSTER] * ("--backend ray" in page.read_text()))
        for page in PAGES
        if re.search("```(sh|python)\n", page.read_text())
    ],
)
def test_examples(page, cli):
    shutil.copytree(ROOT / "configs", "configs")
    Path("data").mkdir()
    for sample in ROOT.glob("data/sample*"):
        shutil.copy(sample, "data")
    names = {}
    for language, block in re.findall(r"(?s)```(sh|python)\n(.*?)```", page.read_text()):
        exec(block, names) if language == "python" else run_shell(block, cli)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        assert not anchor or anchor in [
            title.lower().replace("'", "").replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)
        ]


def test_everything_public_is_in_the_manual():
    members = [name for own in (mfrec.Model, mfrec.Ratings, mfrec.Trainer) for name in vars(own) if name[0] != "_"]
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in [*mfrec.__all__, *members] if name.replace("item_", "user_") not in text] == []


def test_the_table_of_what_goes_with_what_is_the_codes():
    text = support_table.PAGE.read_text()
    assert text == support_table.with_table(text) and "| `--goal lists` | yes | yes | yes | yes | no |" in text
