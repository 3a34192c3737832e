import json
import sys

import numpy as np
import polars as pl
import pytest
from support.adv_bot_flows import binetflow, flows

from redan.cli import main
from redan.cli.report import report as rebuild
from redan.core.errors import InputError
from redan.core.progress import no_progress
from redan.report.markdown import markdown
from redan.rules.resolve import resolve
from redan.studies import adv_bot
from redan.studies.adv_bot.experiments import PAPER
from redan.studies.adv_bot.flows import find_flow_sets


@pytest.fixture
def ctu(tmp_path):
    binetflow(tmp_path / "data/1/a.binetflow", 42, 0)
    binetflow(tmp_path / "data/3/b.binetflow", 44, 1)
    (tmp_path / "data/other.csv").write_text("a,b\n1,2\n")
    return tmp_path / "data"


def test_the_preparation_is_the_papers(ctu):
    (flow_set,), notes = find_flow_sets(ctu, 10_000, no_progress)
    assert not notes and set(flow_set.flows["family"]) == {None, "Neris", "Rbot"}
    assert flow_set.flows["Dur"].max() < 1000
    (a, b), (c, d) = flow_set.sides(10_000, 0).values()
    assert len(a) == len(c) == 3 * len(b) == 3 * len(d) > 150
    assert all(part.y.mean() == 0.5 for part in (a, b, c, d))
    every = np.vstack([part.X for part in (a, b, c, d)])
    assert len(np.unique(every, axis=0)) == len(every) and np.isfinite(every).all()
    threat = resolve(flow_set.rules(shrink=True), a, "rules")
    assert threat.decrease[:4].all() and len(threat.derived) == 5
    for column, formula in threat.derived:
        assert np.array_equal(formula.evaluate(lambda at: a.X[:, at]), a.X[:, column])


def test_cicflowmeter_files_are_read_in_seconds_with_botnets_apart(tmp_path):
    rows = flows(1200).select(
        pl.lit(6).alias("Protocol"),
        (1e6 * pl.col("Dur")).alias("Flow Duration"),
        pl.col("Pkts").alias("Tot Fwd Pkts"),
        pl.lit(1).alias("Tot Bwd Pkts"),
        pl.col("Out").alias("TotLen Fwd Pkts"),
        pl.col("In").alias("TotLen Bwd Pkts"),
        pl.Series("Label", ["Benign", "Bot", "Benign", "DoS <b>|"] * 300),
    )
    rows.write_csv(tmp_path / "day.csv")
    bots, others = find_flow_sets(tmp_path, 10_000, no_progress)[0]
    assert set(bots.flows["family"]) == {None, "Bot"} and set(others.flows["family"]) == {None, "DoS <b>|"}
    assert bots.flows.filter(family="Bot")["Dur"].median() == pytest.approx(2, abs=0.1)


def test_the_command_writes_every_table_beside_the_papers_figures(ctu, tmp_path, monkeypatch, capsys):
    out = tmp_path / "out"
    line = ["redan", "reproduce", "adv-bot", "--data", str(ctu), "--quick", "--out", str(out)]
    monkeypatch.setattr(sys, "argv", line)
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 0
    result, report = json.loads((out / "adv-bot.json").read_text()), (out / "adv-bot.md").read_text()
    assert capsys.readouterr().out == report and "Differences from the paper" in report and "96.9" in report
    page = (out / "adv-bot.html").read_text()
    (out / "adv-bot.html").unlink()
    rebuild(out)
    assert (out / "adv-bot.html").read_text() == page and "redan reproduce adv-bot --data" in page
    # A released result has no command.
    del result["command"]
    tables = result["data"][0]["tables"]
    assert tables.keys() == PAPER.tables.keys() and tables["classes"].keys() == {"Neris", "Rbot"}
    for name in ("MLP", "RF", "KNN"):
        assert tables["clean"][f"defender's {name}"]["F1"][0] > 0.9
        assert tables["transfer"][f"own models: made on {name}"][name] == [0]
    assert tables["protection"]["fusion (Eq. 7)"]["all"] > tables["protection"]["none"]["all"]

    tables["classes"]["<b>|"] = {"own models": [0.25, 0.75, None]}
    assert r"| \<b\>\| | 50.0 (25.0 to 75.0) [2 of 3 seeds] | - |" in markdown(adv_bot.document(result))


def test_a_folder_without_enough_flows_is_refused(tmp_path):
    binetflow(tmp_path / "a.binetflow", 42, 0)
    with pytest.raises(InputError, match=r"a class has 1\d\d distinct TCP flows"):
        find_flow_sets(tmp_path, 10_000, no_progress)
