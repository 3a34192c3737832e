import json

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from support.hardening_tables import apps

from redan.attacks import transfer
from redan.cli.reproduce import reproduce
from redan.core.errors import InputError
from redan.defenses.methods import methods
from redan.defenses.pools import networks
from redan.defenses.pools.recipes import RECIPES
from redan.report.markdown import markdown
from redan.studies import mtd
from redan.studies.mtd import experiments
from redan.studies.mtd.testbed import find_app_sets, split_apps


def write(path, rows=900):
    """Synthetic apps, a third of them malicious."""
    X, y = apps(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame(X).with_columns(label=y).write_csv(path)
    return X, y


def test_the_parts_are_balanced_apart_and_in_the_papers_proportions():
    y = np.repeat([0, 1], [900, 500])
    parts = split_apps(y, 10**6, seed=1)
    whole = (parts.train, parts.validation, parts.test)
    assert [len(part) for part in whole] == [640, 160, 200]
    assert all(y[part].mean() == 0.5 for part in (*whole, parts.synthetic, parts.train[:160]))
    assert sorted(np.concatenate([*whole, parts.spare])) == list(range(len(y)))
    assert y[parts.victims].all() and set(parts.victims) == set(parts.test[1::2]) - set(parts.synthetic)


def test_tables_are_found_by_name_with_their_rules_and_without_repeats(tmp_path):
    X, y = write(tmp_path / "Drebin-215" / "apps.csv")
    (tmp_path / "Drebin-215" / "rules.toml").write_text('default = "decrease"')
    twice, labels = np.vstack([X, X[:50], X[:1]]), np.r_[y, y[:50], 1 - y[0]]
    dump_svmlight_file(twice * 1.0, labels * 1.0, str(tmp_path / "sleipnir.svm"))
    write(tmp_path / "androzoo.csv", rows=100)
    write(tmp_path / "other.csv")
    (drebin, sleipnir), notes = find_app_sets(tmp_path)
    assert (drebin.name, sleipnir.name) == ("Drebin-215", "SLEIPNIR")
    assert not drebin.threat.increase.any() and not sleipnir.threat.decrease.any()
    assert sparse.issparse(sleipnir.table.X) and len(sleipnir.table) == len(drebin.table) - 1
    assert len(notes) == 1 and "Passed over AndroZoo" in notes[0]


def test_a_folder_without_a_known_table_is_refused(tmp_path):
    write(tmp_path / "other.csv")
    with pytest.raises(InputError, match="sleipnir"):
        find_app_sets(tmp_path)


def test_the_command_writes_every_table_beside_the_papers_figures(tmp_path, monkeypatch, capsys):
    few = ("morphence", "stratdef-variety-uniform", "veto")
    monkeypatch.setattr(experiments, "EVALUATED", few)
    monkeypatch.setattr(experiments, "RANKED", ("veto",))
    monkeypatch.setattr(experiments, "methods", lambda: {"pieces": methods()["pieces"]})
    monkeypatch.setattr(networks, "STEPS", 60)
    monkeypatch.setattr("redan.defenses.methods.pieces.MEMBERS", 3)
    monkeypatch.setattr("redan.defenses.methods.pieces.PIECES", 32)
    for name, recipes in transfer.SUBSTITUTES.items():
        small = {
            "mlp": {"max_iter": 30, "learning_rate_init": 0.01},
            "forest": {"n_estimators": 5},
            "svm": {},
        }
        monkeypatch.setitem(transfer.SUBSTITUTES, name, [(kind, small[kind] | own) for kind, own in recipes])
    X, y = apps(900)
    (tmp_path / "data").mkdir()
    dump_svmlight_file(X * 1.0, y * 1.0, str(tmp_path / "data" / "drebin.svm"))
    reproduce("mtd", tmp_path / "data", tmp_path / "out", quick=True, seed=0, jobs=1)

    result, report = (
        json.loads((tmp_path / "out/mtd.json").read_text()),
        (tmp_path / "out/mtd.md").read_text(),
    )
    assert capsys.readouterr().out == report and "Differences from the paper" in report and "96.3" in report
    tables = result["data"][0]["tables"]
    assert tables.keys() == experiments.PAPER.tables.keys()
    morphence, uniform, veto = (RECIPES[name][0] for name in few)
    for name, nature in ((morphence, "hybrid"), (uniform, "dynamic"), (veto, "static")):
        assert tables["fingerprint"][name][nature] == [1]
        assert tables["clean"][name]["accuracy"][0] > 0.85
    assert tables["period"][morphence]["queries"] == [1000]
    assert tables["repeat"][uniform]["black-box query"][0] < tables["repeat"][veto]["black-box query"][0] == 1
    lucky = tables["query-black"][uniform]
    assert lucky["limit 500, ours"] < lucky["limit 500"]
    for cells in tables["ranking"].values():
        assert (
            cells["false positives"] <= [0.01] and cells["proven"] <= cells["unbroken"] <= cells["detected"]
        )

    tables["ranking"][veto]["unbroken"] = [1.5]
    assert "| veto voting |" in markdown(mtd.document(result)).split("| --- |")[1].splitlines()[1]
