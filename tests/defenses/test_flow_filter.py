import itertools
import shlex
import sys

import numpy as np
import polars as pl
import pytest
from support.adv_bot_flows import RULES, flows

import redan
from redan.cli import main
from redan.data import table_from
from redan.defenses.filtering import add_filter
from redan.defenses.flow_filter import FlowFilter, fuse, retrained_pair
from redan.models.forms import Layer, Linear, Lowered
from redan.models.load import as_detector
from redan.models.saved import Model
from redan.rules.resolve import resolve
from redan.rules.schema import Rules, to_toml
from redan.training.fit import fit

TABLE = table_from(flows())
# Members that answer with one column each, so that a row is their three probabilities.
ECHOES = [Lowered(Linear(Layer(column[:, None], np.zeros(1)))) for column in np.eye(3)]
P, W = np.array([0.9, 0.8, 0.4]), np.array([0.97, 0.96, 0.70])


def dempster(p, w):
    """The pignistic chance of "adversarial", by Dempster's rule as it is defined."""
    masses = {"a": 0.0, "c": 0.0, "ac": 0.0, "": 0.0}
    sources = [{"a": wi * pi, "c": wi * (1 - pi), "ac": 1 - wi} for pi, wi in zip(p, w, strict=True)]
    for choice in itertools.product(*(source.items() for source in sources)):
        shared = "".join(label for label in "ac" if all(label in own for own, _ in choice))
        masses[shared] += np.prod([mass for _, mass in choice])
    return (masses["a"] + masses["ac"] / 2) / (1 - masses[""])


def test_the_fusions_give_the_worked_values():
    assert fuse(ECHOES, W, "weighted").score(P[None])[0] == pytest.approx(0.73042, abs=1e-5)
    assert dempster(P, W) == pytest.approx(0.95263, abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_the_saved_fusion_rejects_what_dempsters_rule_does(seed):
    rng = np.random.default_rng(seed)
    w, p = rng.uniform(0.3, 0.99, 3), np.vstack([rng.beta(0.3, 0.3, (300, 3)), np.eye(3), 1 - np.eye(3)])
    expected = np.array([dempster(row, w) for row in p])
    clear = abs(expected - 0.5) > 1e-3
    assert np.array_equal((fuse(ECHOES, w, "dempster-shafer").score(p) > 0.5)[clear], (expected > 0.5)[clear])


@pytest.fixture(scope="module")
def guarded():
    """A filter in front of XGBoost, which sends missing cells its own way; and rows of every sort."""
    from xgboost import XGBClassifier

    library = XGBClassifier(n_estimators=10, colsample_bytree=0.4).fit(TABLE.X, TABLE.y)
    detector = Model(as_detector(library).lower(), TABLE.names, 0.7, "XGBoost")
    padded = TABLE.X[TABLE.y == 1] * [1, 1, 4, 1, 3, 1]
    guard = FlowFilter.fit(detector, resolve(Rules(**RULES), TABLE, "rules"), TABLE, padded)
    X = np.vstack([TABLE.X, padded])
    X[np.random.default_rng(0).random(X.shape) < 0.2] = np.nan
    return library, detector, guard, padded, X


@pytest.mark.parametrize("fusion", ["weighted", "dempster-shafer"])
def test_the_pipeline_flags_exactly_what_filter_or_detector_does(guarded, fusion, tmp_path):
    library, _, guard, _, X = guarded
    guard.pipeline(fusion).save(tmp_path / "m.redan")
    rejected, detected = guard.parts()[fusion].score(X) > 0.5, library.predict_proba(X)[:, 1] > 0.7
    assert (rejected & ~detected).any() and (detected & ~rejected).any()
    assert np.array_equal(redan.load(tmp_path / "m.redan").predict(X), rejected | detected)


def test_each_network_reads_its_own_group_alone(guarded):
    guard = guarded[2]
    read = {name: member.form.layers[0].weights.any(axis=1) for name, member in guard.members.items()}
    assert {name: np.flatnonzero(own).tolist() for name, own in read.items()} == {
        "modifiable": [0, 1, 2, 3],
        "dependent": [4],
        "fixed": [5],
    }
    assert guard.weights[0] > 0.9


def test_the_baseline_stops_a_flow_that_either_network_flags(guarded):
    _, detector, _, padded, X = guarded
    robust, pair = retrained_pair(detector, TABLE, padded)
    assert robust.predict(padded).mean() > 0.95
    assert np.array_equal(pair.predict(X), robust.predict(X) | detector.predict(X))


def test_the_command_stops_the_papers_attack_and_its_file_is_audited_with_proofs(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    flows().write_csv("flows.csv")
    fit(TABLE, "linear").save("plain.redan")
    (tmp_path / "rules.toml").write_text(to_toml(Rules(**RULES)))
    line = "redan flow-filter plain.redan flows.csv --rules rules.toml --test-out test.csv --out whole.redan"
    monkeypatch.setattr(sys, "argv", shlex.split(line))
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 0
    rates = {line[:28].strip(): line[28:].split() for line in capsys.readouterr().out.splitlines()}
    assert rates["detector alone"][0] == "0%" and float(rates["filter and detector"][0][:-1]) > 90

    test = pl.read_csv("test.csv")
    plain, whole = (redan.audit(m, test, rules="rules.toml", limit=4) for m in ("plain.redan", "whole.redan"))
    assert whole.record["model"]["no_form"] is None and (whole.rows["lower"] > 0).all()
    assert (whole.rows["upper"].fill_null(np.inf) >= plain.rows["lower"]).all()


def test_a_detector_that_the_attack_cannot_pass_needs_no_filter():
    always = Model(
        Lowered(Linear(Layer(np.zeros((6, 1)), np.ones(1))), fill=np.zeros(6)), TABLE.names, 0.5, ""
    )
    with pytest.raises(redan.InputError, match="too few flows"):
        add_filter(always, TABLE.take(np.arange(40)), RULES)
