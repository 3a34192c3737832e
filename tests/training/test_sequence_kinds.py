"""The HMM pair, the LSTM and the SVMs: as the paper sets them, as their libraries score, and in audits."""

import itertools
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import sparse
from support.exhaustive import assert_agrees, cheapest, every_row, random_rules
from support.saved_forms import small_models

import redan
from redan.core import limits
from redan.core.errors import InputError
from redan.data import table_from
from redan.models.forms import Chain, Hmm
from redan.training.fit import fit
from redan.training.kinds import KINDS

PAPER = ["hmm", "lstm", "svm", "nystrom", "rbf"]


def apps(rows=400, width=9):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=rows)
    return (rng.random((rows, width)) < np.where((np.arange(width) % 2)[None] == y[:, None], 0.8, 0.15)), y


@cache
def trained(kind):
    return fit(table_from(*apps()), kind)


def test_the_kinds_have_the_papers_sizes():
    hmm, lstm, nystrom = (trained(kind).lowered.form for kind in ("hmm", "lstm", "nystrom"))
    assert hmm.malicious.emissions.shape == hmm.benign.emissions.shape == (6, 9)
    assert np.array_equal(hmm.benign.emissions, hmm.benign.emissions.astype(np.float32))
    assert lstm.recurrent.shape == (64, 256) and lstm.columns.shape == (9, 1)
    assert nystrom.dual.shape == (300,) and nystrom.likeness.square == pytest.approx(-1 / 9)


@pytest.mark.parametrize("kind", PAPER)
def test_an_audit_holds_the_true_cost_between_its_bounds(kind):
    model, (X, y) = trained(kind), apps()
    assert model.score(X, y) > 0.95
    rows, rules = np.unique(X[y == 1], axis=0)[::6], random_rules(np.random.default_rng(1), 9)
    result = redan.audit(model, rows, np.ones(len(rows)), rules=rules, budget=4, jobs=1)
    truth = cheapest(model.lowered.score, rows, rules, model.threshold)
    assert ((truth > 0) & (truth <= 4)).any() and (truth > 4).any()
    assert_agrees(result, truth)


@pytest.mark.parametrize("kind", ["nystrom", "rbf"])
def test_a_kernel_machines_proofs_hold_beside_a_scaled_column(kind):
    (X, y), rng = apps(), np.random.default_rng(0)
    sizes = rng.normal(1e4 + 50 * y, 100)
    model = fit(table_from(np.column_stack([X, sizes]), y), kind)
    rows, rules = np.column_stack([X, sizes])[:30], random_rules(rng, 9)
    bits = [entry | {"binary": True} for entry in rules["features"]]
    frozen = {"features": [*bits, {"names": ["f9"], "allow": "none"}]}
    result = redan.audit(model, rows, y[:30], rules=frozen, budget=6, jobs=1)

    def true_cost(row):
        def score(points):
            return model.lowered.score(np.column_stack([points, np.full(len(points), row[9])]))

        return cheapest(score, [row[:9]], rules, 0)[0]

    assert_agrees(result, np.array([true_cost(row) for row in rows[y[:30] == 1]]))


def test_the_forward_pass_is_the_sum_over_every_path_of_states():
    form = small_models()["hmm"].lowered.form
    rows, chain = every_row(3), form.malicious
    for row, found in zip(rows, chain.log_likelihood(form.sequences(rows)), strict=True):
        symbols = np.flatnonzero(row)
        paths = map(np.array, itertools.product(range(2), repeat=len(symbols))) if row.any() else ()
        chances = [
            chain.start[p[0]] * chain.transitions[p[:-1], p[1:]].prod() * chain.emissions[p, symbols].prod()
            for p in paths
        ]
        assert found == pytest.approx(np.log(sum(chances) or 1))


def test_a_long_sequence_does_not_underflow_and_an_empty_one_is_benign():
    one, width = np.ones((1, 1)), 5000
    chains = (Chain(one[0], one, np.full((1, width), chance)) for chance in (1e-9, 1e-10))
    rows = np.array([np.ones(width), np.zeros(width), np.full(width, np.nan)])
    margins = Hmm(*chains, np.arange(width), width).margin(rows)
    assert margins == pytest.approx([width * np.log(10), 0, np.nan], nan_ok=True)


@pytest.mark.parametrize("form", ["hmm", "lstm"])
def test_sequences_keep_their_order_when_the_columns_move(form):
    lowered, rows = small_models()[form].lowered, every_row(4)
    moved = lowered.remap(np.array([3, -1, 0]), 4)
    expected = lowered.score(np.column_stack([rows[:, 3], np.zeros(16), rows[:, 0]]))
    assert moved.score(rows) == pytest.approx(expected)
    assert moved.score(sparse.csr_array(rows)) == pytest.approx(expected)
    assert moved.score(rows[:0]).shape == (0,)


def test_an_lstm_scores_a_row_alike_whichever_rows_share_its_steps():
    form, rng = trained("lstm").lowered.form, np.random.default_rng(0)
    rows = rng.choice([0, -0.0, 1, 2.5, np.nan], (700, 9), p=[0.5, 0.05, 0.4, 0.04, 0.01])
    alone = [form.margin(row[None])[0] for row in rows[:150]]
    assert form.margin(rows)[:150] == pytest.approx(alone, abs=1e-10, nan_ok=True)


@pytest.mark.parametrize(("kind", "form", "method"), [("hmm", "Hmm", "margin"), ("lstm", "Lstm", "states")])
def test_a_form_that_strays_from_its_library_is_not_saved(kind, form, method, monkeypatch):
    form = getattr(redan.models.forms, form)
    right = getattr(form, method)
    monkeypatch.setattr(form, method, lambda self, X: right(self, X) * (1 + 1e-5))
    with pytest.raises(InputError, match="disagrees with its own library"):
        fit(table_from(*apps(60)), kind, {"updates": 2} if kind == "lstm" else {})


def test_what_a_kind_cannot_learn_from_is_refused(monkeypatch):
    X, y = apps()
    with pytest.raises(InputError, match="one class are empty"):
        fit(table_from(X * y[:, None], y), "hmm")
    monkeypatch.setitem(KINDS, "rbf", replace(KINDS["rbf"], row_limit=replace(limits.KERNEL_ROWS, most=399)))
    with pytest.raises(InputError, match="nystrom"):
        fit(table_from(X, y), "rbf")
