import csv
import json
import sys
import xml.etree.ElementTree as xml
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import mfrec
from mfrec.studies import experiment
from mfrec.studies.plan import read_plan
from mfrec.studies.report import promotion_map, write_report
from mfrec.studies.tables import provenance, summary_table
from mfrec.training.run import run_to_end
from tests.helpers import PAPER, ROOT

PLAN = """
data: [{name: mine, ratings: r.csv}]
settings: {factors: 8, epochs: 4, reg: 0.05}
variants:
  plain: {}
  mixed: {precision: mascot, first_check: 0, interval: 1, groups: 4, threshold: [0, 1e9]}
seeds: [0, 1]
"""


@pytest.fixture
def run(cli, write):
    cli("synth", "--ratings", 3000, "--out", "r.csv")
    return lambda plan, *more, status=0: cli("experiment", write(plan, "e.yaml"), *more, "--out", "out", status=status)


def rows(name):
    return list(csv.DictReader(Path("out", f"{name}.csv").read_text("utf-8").splitlines()))


def tags(path):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(Path(path).read_text("utf-8"))
    return found


def test_every_run_has_a_row_that_says_how_to_repeat_it(run):
    run(PLAN)
    results = rows("results")
    assert [row["variant"] for row in results] == ["plain", "mixed, threshold 0", "mixed, threshold 1e9"] * 2
    assert [json.loads(row["config"])["seed"] for row in results] == [0, 0, 0, 1, 1, 1]
    assert [float(row["fp32_share"]) for row in rows("summary")] == pytest.approx([1, 1, 0], abs=0.05)
    assert "numba" in json.loads(results[0]["versions"]) and json.loads(results[0]["hardware"])["cores"] > 0
    assert len({row["data_hash"] for row in results}) == 1 and len(rows("epochs")) == 24
    images = [attributes["src"] for tag, attributes in tags("out/report.html") if tag == "img"]
    assert len(images) == len(list(Path("out/figures").iterdir())) == 4
    assert all(source.startswith("data:") for source in images)


def test_a_stopped_experiment_goes_on_but_new_data_or_settings_run_anew(run, monkeypatch, cli):
    calls, real = [], experiment.run_to_end

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(experiment, "run_to_end", counted)
    run(PLAN, status=130)
    assert run(PLAN).err.count("kept from before") == 2 and len(calls) == 7
    assert run(PLAN.replace("plain: {}", "plain: {lr: 0.01}")).err.count("kept from before") == 4
    cli("synth", "--ratings", 3000, "--seed", 1, "--out", "r.csv")
    assert "kept from before" not in run(PLAN).err


def test_results_with_the_old_key_of_audience_factors_are_kept_and_shown_with_the_present_one(run):
    plan = "settings: {factors: 8, epochs: 1, reg: 0.05}"
    run(plan, "r.csv")
    before, (path,) = rows("results"), Path("out/runs").iterdir()
    path.write_text(path.read_text("utf-8").replace('"audience_factors"', '"implicit"'))
    assert "kept from before" in run(plan, "r.csv").err and rows("results") == before


def test_a_failed_run_is_recorded_and_the_rest_go_on(run):
    plan = "settings: {factors: 8, epochs: 2}\nvariants: {wild: {lr: 1000, optimizer: sgd, reg: 0}, tame: {}}"
    assert "1 of 2 runs failed" in run(plan, "r.csv", status=1).err
    assert [(row["status"], "diverged" in row["error"]) for row in rows("results")] == [
        ("failed", True),
        ("done", False),
    ]
    assert "diverged" in Path("out/report.html").read_text("utf-8")


def test_names_stay_text(run):
    name = r'=1+1<script>alert("x")</script> $\bad{$ 日本'
    quoted = json.dumps(name, ensure_ascii=False)
    plan = (
        f"name: {quoted}\ndata: [{{name: {quoted}, ratings: r.csv}}]\nvariants: {{{quoted}: {{factors: 8}}, b: {{}}}}"
    )
    run(plan)
    assert "script" not in [tag for tag, _ in tags("out/report.html")]
    assert "&lt;script&gt;" in Path("out/report.html").read_text("utf-8")
    assert rows("summary")[0]["variant"] == f"'{name}"
    for figure in Path("out/figures").iterdir():
        assert not [node for node in xml.parse(figure).iter() if node.tag.endswith("script")]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("variant: {}", "Did you mean 'variants'"),
        ("variants: {a: {factor: 3}}", "variant 'a': Unknown setting 'factor'"),
        ("variants: [a, b]", "needs a name"),
        ("seeds: 3", "List the seeds"),
        ("data: [{ratings: r.csv, holdout: 0}]", "needs test ratings"),
        ("variants: {a: {seed: 3}}", "Seeds are listed"),
        ("seeds: [x]", "seed must be"),
        ("data: [missing.csv]", "no such file"),
        ("data: [r.csv, r.csv]", "one name"),
        ("data: [{synthetic: big}]", "Unknown shape"),
        ("factors: 8", "settings of one run"),
    ],
)
def test_a_bad_plan_is_refused_before_any_run(run, plan, message):
    assert message in run(plan, status=2).err
    assert not list(Path().glob("out/runs/*"))


def test_the_map_shows_a_group_in_fp32_from_the_epoch_after_its_promotion():
    check = {"statistic": {"users": [1, 9]}, "promoted": {"users": [1]}}
    assert promotion_map([{"epoch": 1}, {"epoch": 2} | check, {"epoch": 3}], "users").tolist() == [[0, 0, 0], [0, 0, 1]]


def test_the_ready_experiments():
    paper = read_plan(str(ROOT / "configs/paper.yaml"))
    assert len({config.precision for config in paper.variants.values()}) == 7
    assert paper.variants["fp16 stochastic"].epochs == 50 and paper.data[0].synthetic
    assert [len(read_plan(str(ROOT / f"configs/{n}.yaml")).variants) for n in ("sensitivity", "optimizers")] == [10, 3]


def test_the_report_of_one_run(cli):
    cli("train", "--factors", 8, "--epochs", 2, "--holdout", 0, "--report", "run.html")
    assert [tag for tag, _ in tags("run.html")].count("img") == 3
    assert "Synthetic ratings" in Path("run.html").read_text("utf-8")


def test_the_report_of_a_run_that_lost_its_test_ratings_on_resuming(cli, write):
    path = write("a,x,1\nb,y,2\n")
    with mfrec.Trainer(path, test=path, checkpoint="c") as trainer:
        next(trainer)
    cli("train", path, "--holdout", 0, "--checkpoint", "c", "--resume", "--report", "run.html")
    assert [tag for tag, _ in tags("run.html")].count("img") == 3


def test_seeds_that_disagree_are_each_shown(small, tmp_path):
    def run(seed, threshold):
        settings = PAPER | {"precision": "switch", "factors": 16, "epochs": 6, "first_check": 0, "interval": 1}
        report = run_to_end(small, settings | {"seed": seed, "threshold": threshold, "holdout": 0.1}).report
        return report | {"dataset": "d", "variant": "v", "seed": seed, "status": "done"} | provenance("cpu")

    runs = [run(0, 1e9), run(1, 1e9), run(2, 0)]
    write_report("t", runs, tmp_path / "r.html", tmp_path / "figures")
    assert "<td>0%, 0%, 100%</td>" in (tmp_path / "r.html").read_text("utf-8")
    assert summary_table(runs)[0]["fp32_share_by_seed"] == "0%, 0%, 100%"
    assert all(
        f"v, seed {seed}: users" in (tmp_path / "figures/1-promotions.svg").read_text("utf-8") for seed in range(3)
    )


PAIRED = """
data: [{name: "a|b & c", ratings: r.csv, folds: 2}]
settings: {factors: 8, epochs: 4, reg: 0.05, threads: 1}
variants: {base: {}, again: {}, 50%_less: {factors: 0}, own: {precision: mine}}
baseline: base
seeds: [0, 1]
"""


class Everything(mfrec.Policy):
    after = 1

    def check(self, epoch, users, items):
        users.promote(users.rows * (epoch >= self.after) > 0)


def test_variants_are_compared_with_a_baseline_over_folds_and_seeds(run, write):
    plan, records = write(PAIRED, "e.yaml"), []
    base, again, less, own = mfrec.experiment(plan, out="out", policies={"mine": Everything}, callback=records.append)
    results = rows("results")
    assert [(row["fold"], row["seed"]) for row in results[::4]] == [("1", "0"), ("1", "1"), ("2", "0"), ("2", "1")]
    assert {(record["variant"], record["fold"], record["epoch"]) for record in records} >= {("own", 2, 4)}
    errors = np.array([float(row["rmse"]) for row in results]).reshape(4, 4)
    assert less["rmse_difference"] == pytest.approx((errors[:, 2] - errors[:, 0]).mean())
    assert own["rmse_low"] < own["rmse_difference"] < own["rmse_high"] < own["rmse_difference"] + own["rmse_se"]
    assert (base["rmse_difference"], again["rmse_low"], again["rmse_high"]) == (None, 0, 0)
    assert [name for name in own if "config" in name] == ["config.factors", "config.precision"]
    assert (own["config.precision"], results[2]["config.factors"], own["runs"]) == ("mine", "0", 4)
    markdown, latex = (Path(f"out/summary.{suffix}").read_text("utf-8") for suffix in ("md", "tex"))
    assert r"| a\|b \& c | 50%\_less | 0 |" in markdown and r"a\textbar{}b \& c & 50\%\_less & 0 &" in latex
    assert "NDCG" not in markdown + latex and ("Peak" in markdown) == (sys.platform == "linux")

    records.clear(), mfrec.experiment(plan, out="out", policies={"mine": Everything}, callback=records.append)
    assert not records
    (later := Everything()).after = 2
    mfrec.experiment(plan, out="out", policies={"mine": later}, callback=records.append)
    assert {record["variant"] for record in records} == {"own"}


def test_the_interval_of_one_pair_of_runs_is_that_of_evaluate(run, cli):
    cli("split", "r.csv", "--out=p")
    data, settings = "data: [{ratings: p/train.csv, test: p/test.csv}]", {"epochs": 4, "reg": 0.05, "threads": 1}
    run(f"{data}\nsettings: {settings}\nvariants: {{a: {{factors: 0}}, b: {{factors: 8}}}}\nbaseline: a")
    a, b = (mfrec.train("p/train.csv", factors=factors, **settings) for factors in (0, 8))
    expected, found = b.evaluate("p/test.csv", against=a).against["rmse"], rows("summary")[1]
    for name in ("difference", "low", "high"):
        assert float(found[f"rmse_{name}"]) == pytest.approx(expected[name], rel=1e-3)
    assert "none of the variants: a" in run("variants: {a: {}}\nbaseline: b", status=2).err


def test_a_stopped_experiment_leaves_its_summary(run, write):
    def stop(record):
        if record["variant"] != "plain":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mfrec.experiment(write(PLAN, "e.yaml"), out="out", callback=stop)
    assert [row["variant"] for row in rows("summary")] == ["plain"] and "plain" in Path("out/summary.tex").read_text(
        "utf-8"
    )


SMALL = f"data: ['{ROOT / 'data/sample.csv'}']\nsettings: {{factors: 8, epochs: 1, reg: 0.05}}\nseeds: [0, 1]"


def test_without_matplotlib_an_experiment_writes_its_tables_and_a_report_is_refused(cli, write, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None), monkeypatch.delitem(sys.modules, "mfrec.studies.report")
    assert "tables only" in cli("experiment", write(SMALL), "--out=out").err and Path("out/summary.csv").exists()
    assert "extra 'report'" in cli("train", "--report=r.html", status=2).err


def test_a_table_that_is_locked_for_a_while_does_not_stop_the_runs(cli, write, monkeypatch):
    write_all = experiment.tables.write_all

    def locked_at_first(results, folder):
        if len(results) == 1:
            raise mfrec.MfrecError("Cannot write summary.csv.")
        write_all(results, folder)

    monkeypatch.setattr(experiment.tables, "write_all", locked_at_first)
    assert "written at the end" in cli("experiment", write(SMALL), "--out=out").err
    assert Path("out/results.csv").read_text("utf-8").count("\n") == 3


def test_a_policy_is_known_by_the_code_of_its_helpers_and_not_by_their_addresses():
    source = "def helper(): return {}\nclass Mine(Policy):\n check = staticmethod(lambda *_: helper())"
    scopes = [{"Policy": mfrec.Policy, "__name__": "mine"} for _ in range(3)]
    for value, scope in zip((1, 1, 2), scopes, strict=True):
        exec(source.format(value), scope)
    first, same, other = (repr([*experiment._traits(scope["Mine"])]) for scope in scopes)
    assert first == same != other
