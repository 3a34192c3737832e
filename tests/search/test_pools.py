"""Pools of every policy against exhaustive search, with verdicts worked out apart from `Pool`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from support.exhaustive import assert_agrees, cheapest, every_row, random_rules
from support.scikit_checks import fitted
from typer.testing import CliRunner

import redan
from redan.cli import app
from redan.core.errors import InputError
from redan.models.detector import NotLowerable
from redan.models.forms import Dense, Layer, Linear, Lowered, Pool
from redan.models.load import as_detector
from redan.models.saved import Model

WIDTH = 8
ONES = np.ones(24, int)


def network(rng):
    inner = Layer(rng.normal(size=(WIDTH, 5)), rng.normal(size=5), "relu")
    return Dense((inner, Layer(rng.normal(size=(5, 1)), np.zeros(1))))


@pytest.fixture(scope="module")
def forests():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (100, WIDTH))
    labels = (X @ rng.normal(size=(WIDTH, 4))).T
    grown = (fitted(RandomForestClassifier(3, random_state=0), X, y > np.median(y)) for y in labels)
    return [as_detector(forest).lower().form for forest in grown]


def case(forests, seed, policy):
    """A model, rows, rules, and a function that gives each member's verdicts."""
    rng = np.random.default_rng(seed)
    members = [forests[seed % 4], *(network(rng) for _ in range(rng.integers(1, 5)))]
    # Cuts lie between two margins, where no rounding decides a verdict.
    levels = [np.unique(member.margin(every_row(WIDTH)).round(6)) for member in members]
    cuts = np.array([own[int(rng.uniform(0, 0.5) * (len(own) - 1)) :][:2].mean() + 1e-5 for own in levels])
    tickets = rng.integers(1, 1 + 3 ** (seed % 2), len(members))
    pool = Pool(tuple(members), cuts, tickets, policy, quorum=int(rng.integers(1, tickets.sum() + 1)))
    rules = random_rules(rng, WIDTH) | {"combine": "max" if seed % 7 == 6 else "sum"}

    def flags(X):
        return np.array([member.margin(X) > cut for member, cut in zip(members, cuts, strict=True)])

    model = Model(Lowered(pool), None, 0.5, "a pool")
    return model, rng.integers(0, 2, (len(ONES), WIDTH)).astype(float), rules, flags


@pytest.mark.parametrize("effort", [1, 2e-5])
def test_votes_are_solved_exactly_and_little_effort_proves_nothing_false(forests, effort):
    for seed in range(21):
        model, X, rules, flags = case(forests, seed, "vote")
        pool = model.lowered.form
        rows = sparse.csr_array(X) if seed % 3 else X
        result = redan.audit(model, rows, ONES, rules=rules, budget=4, effort=effort, jobs=1)
        truth = cheapest(lambda X, p=pool, f=flags: p.tickets @ f(X) >= p.quorum, X, rules)
        assert_agrees(result, truth, exact=effort == 1)
        assert "mean_chances" not in result.summary


@pytest.mark.parametrize("policy", ["draw", "turns"])
def test_a_moving_pool_is_evaded_half_the_time_and_proven_on_every_draw(forests, policy):
    seen = set()
    for seed in range(21):
        model, X, rules, flags = case(forests, seed, policy)
        tickets = model.lowered.form.tickets

        def chance(X, tickets=tickets, flags=flags):
            return tickets @ flags(X) / tickets.sum()

        result = redan.audit(model, X, ONES, rules=rules, budget=2, jobs=1)
        half, once = cheapest(chance, X, rules), cheapest(lambda X, f=flags: f(X).all(axis=0), X, rules)
        wanted = np.select([half == 0, half <= 2, once > 2], ["missed", "evaded", "proven"], "open")
        assert result.rows["status"].to_list() == wanted.tolist()
        lower, upper = result.rows["lower"].to_numpy(), result.rows["upper"].to_numpy()
        assert (lower <= once).all() and (lower == once)[once <= 2].all() and (upper == half)[half <= 2].all()

        edited = X.copy()
        for row in np.flatnonzero(wanted == "evaded"):
            for name, value in result.rows["edits"].to_list()[row].items():
                edited[row, int(name[1:])] = value
        if (half > 0).any():
            passing = 1 - chance(edited)[half > 0].mean()
            assert result.summary["mean_chances"]["detected"] == pytest.approx(passing)
        seen |= set(wanted)
    assert seen == {"missed", "evaded", "proven", "open"}


def lines(*weights):
    return tuple(Linear(Layer(np.array(own, float)[:, None], np.ones(1))) for own in weights)


def rare_hole():
    """One draw in ten can be passed with one edit. The others cannot be passed at all."""
    pool = Pool(lines([-2, 0], [0, 1]), np.zeros(2), np.array([1, 9]), "draw")
    return Model(Lowered(pool), None, 0.5, "a pool")


def test_a_rare_draw_blocks_the_proof_even_without_a_form():
    def no_form():
        raise NotLowerable("it is hidden")

    for model in (rare_hole(), replace(rare_hole().detector(), lower=no_form)):
        result = redan.audit(model, np.zeros((1, 2)), [1], budget=2)
        assert result.rows["status"].to_list() == ["open"]
    assert "a caught row passes 0% of queries" in repr(result)


def test_a_moving_pool_refuses_a_false_positive_rate():
    with pytest.raises(InputError, match="redan harden --fpr"):
        redan.audit(rare_hole(), np.eye(2), [1, 0], fpr=0.1)


def test_a_rare_draws_false_positives_count(tmp_path):
    pool = Pool(lines([0, 0], [-2, 0]), np.zeros(2), np.array([1, 9]), "draw")
    X, y = np.array([[0, 0]] + [[1, 0]] * 20), [1] + [0] * 20
    summary = redan.audit(Model(Lowered(pool), None, 0.5, "a pool"), X, y, budget=1).summary
    assert summary["false_positives"] == 2 and summary["mean_chances"]["false_positive"] == pytest.approx(0.1)

    files = [tmp_path / name for name in ("pool.redan", "rows.csv", "scores.csv")]
    Model(Lowered(pool), None, 0.5, "a pool").save(files[0])
    np.savetxt(files[1], np.c_[X, y], "%d", ",", header="a,b,label", comments="")
    said = CliRunner().invoke(app, ["predict", *map(str, files[:2]), "--out", str(files[2])]).output
    assert "2 of 20 benign rows" in said


@pytest.mark.parametrize(
    ("threshold", "often"),
    [(0.5, "at least half the time"), (0, "on every draw"), (0.95, "at least 5.0% of")],
)
def test_the_report_says_how_often_an_evasion_passes(threshold, often):
    said = repr(
        redan.audit(rare_hole(), np.zeros((1, 2)), [1], budget=2, threshold=threshold, access="labels")
    )
    assert f"and passes {often}" in said
    assert ("half the time" in said) == (threshold == 0.5)
