"""The query, transfer and universal attacks of the paper on moving targets, and the crafts under them."""

import numpy as np
import pytest
from scipy import sparse
from support import adv_bot_flows
from support.query_targets import RULES, WEIGHTS, WIDTH, Counted, edited, grant, margin, optimum, rows, score

import redan
from redan.attacks.catalogue import named_attacks
from redan.attacks.crafting import attacks_for, craft, crafted_rows, gradient
from redan.attacks.meter import Meter
from redan.attacks.query import query_attack
from redan.attacks.transfer import Transfer, examples, learning_set, substitutes
from redan.attacks.universal import greedy_flip_set, propose_for_each_row, shared_flip_sets
from redan.core.errors import InputError
from redan.models.forms import Dense, Forest, Layer, Linear, Link, Lowered, Step
from redan.rules.edits import Proposals, apply

X, Y = rows()
MALWARE, GRANT = X[Y == 1], grant(X, Y)
LINEAR = Lowered(Linear(Layer(WEIGHTS[:, None], np.array([-0.05]))), Link((Step("sigmoid"),)))


@pytest.fixture(scope="module")
def models():
    return substitutes(X, Y == 1)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "identity"])
def test_gradients_match_finite_differences(activation):
    rng = np.random.default_rng(0)
    hidden = [Layer(rng.normal(size=(size, 5)), rng.normal(size=5), activation, 0.1) for size in (4, 5)]
    form, at = Dense((*hidden, Layer(rng.normal(size=(5, 1)), np.zeros(1)))), rng.random((6, 4))
    slopes = [(form.margin(at + step) - form.margin(at - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    assert np.allclose(gradient(Lowered(form), at), np.transpose(slopes), atol=1e-5)


def test_the_svm_attack_is_optimal_on_a_linear_model():
    best = np.array([optimum(row) for row in MALWARE])
    flips = np.diff(craft("svm", LINEAR, GRANT.threat, MALWARE).start)
    assert (flips == best)[np.isfinite(best)].all()


@pytest.mark.parametrize("name", ["bim", "fgsm", "jsma"])
def test_a_budget_keeps_the_flips_that_matter_most(name):
    made = crafted_rows(name, LINEAR, GRANT.threat, sparse.csr_array(MALWARE), budget=1)
    most = np.maximum((WEIGHTS * (2.0 * MALWARE - 1))[:, 6:].max(axis=1), 0)
    assert sparse.issparse(made)
    assert np.allclose(margin(MALWARE) - margin(made), most)


def test_flips_that_break_a_constraint_are_reverted():
    threat = grant(X, Y, rules=RULES | {"constraints": ["f14 + f15 <= 1"]}).threat
    made = apply(threat, MALWARE, craft("fgsm", LINEAR, threat, MALWARE))
    assert made.valid.all()
    assert made.X[:, 13].all()


def test_the_tree_attack_takes_the_nearest_allowed_leaf():
    # Benign if f6 is clear. Otherwise, benign only if f7, and then f8 and f9, are set.
    feature = np.array([6, -1, 7, -1, 8, -1, 9, -1, -1], np.int32)
    left, value = np.arange(1, 10, dtype=np.int32), np.array([0, 0, 0, 1, 0, 1, 0, 1, 0.0])
    tree = Lowered(Forest(WIDTH, left[:1] - 1, feature, np.full(9, 0.5), feature < 0, left, left + 1, value))
    row = np.isin(np.arange(WIDTH), [6, 7]).astype(np.uint8)[None]
    assert attacks_for(tree) == ("tree",)
    assert craft("tree", tree, GRANT.threat, row).column.tolist() == [8, 9]
    frozen = grant(X, Y, rules={"default": "both", "features": [{"names": ["f9"], "allow": "none"}]}).threat
    assert craft("tree", tree, frozen, row).column.tolist() == [6]


def test_the_gray_box_query_attack_adds_the_commonest_benign_features():
    meter = Meter(score, 0.5, GRANT.threat, MALWARE, 4)
    claims, order = (
        query_attack(meter, GRANT, gray=True),
        np.argsort(-X[Y == 0].sum(axis=0).astype(int), kind="stable"),
    )
    expected = {}
    for at, row in enumerate(MALWARE.copy()):
        for spent, column in enumerate([c for c in order if c >= 4 and not row[c]][:4], 1):
            row[column] = 1
            if margin(row) <= 0:
                expected[at] = spent
                break
    assert expected
    assert dict(zip(claims.proposals.row.tolist(), claims.spent.tolist(), strict=True)) == expected


@pytest.mark.parametrize(
    "name", [name for name, attack in named_attacks().items() if attack.access != "full"]
)
def test_each_attack_runs_within_its_limits(name):
    target = Counted()
    result = redan.audit(target, X, Y, rules=RULES, budget=6, attack=name, queries=12)
    assert result.record["access"] == ("labels" if name.startswith("query") else "transfer")
    assert result.rows["queries"].max() <= 12
    assert target.count == result.rows["queries"].sum() + 3 * Y.sum() + (Y == 0).sum()
    assert result.summary["evaded"] > 0
    for row in result.rows.filter(status="evaded").iter_rows(named=True):
        assert margin(edited(X, row)) <= 0
        assert row["attack"] == name
        assert len(row["edits"]) == row["upper"] <= 6
    with pytest.raises(InputError, match="flips 0/1 features"):
        redan.audit(lambda X: X["Out"] < 600, adv_bot_flows.flows(40), rules=adv_bot_flows.RULES, attack=name)


def test_only_the_black_box_set_is_labelled_by_the_target():
    meter = Meter(lambda X: 1 - score(X), 0.5, GRANT.threat, MALWARE, 100)
    cells, labels = learning_set(meter, GRANT, Transfer(gray=True, size=20))
    assert (meter.spent.sum(), labels.tolist()) == (0, (margin(cells) > 0).tolist())
    cells, labels = learning_set(meter, GRANT, Transfer(size=20))
    assert (meter.spent.sum(), labels.tolist()) == (20, (margin(cells) <= 0).tolist())


def test_theta_is_the_share_of_substitutes_evaded(models):
    found = examples(models, GRANT, MALWARE)
    assert [attacks_for(model) for model in models] == [("tree",), ("bim", "fgsm", "jsma"), (), ("svm",)]
    kept = apply(GRANT.threat, MALWARE, found.evading(0.75)).X
    assert 0 < len(kept) < len(found.evaded_share)
    assert (sum(model.score(kept) <= 0.5 for model in models) >= 3).all()


def test_a_set_is_universal_only_if_another_row_uses_it():
    sets = Proposals(
        np.array([0, 0, 1, 2]), np.array([0, 1, 2, 4, 6]), np.array([5, 5, 7, 8, 8, 7]), np.ones(6)
    )
    assert shared_flip_sets(sets).row.tolist() == [1, 2]


def test_the_optimised_set_serves_rows_that_it_never_saw():
    columns, values = greedy_flip_set([LINEAR], GRANT, MALWARE[:15], flips=3)
    assert (sorted(columns), values.tolist()) == ([13, 14, 15], [1, 1, 1])
    made = apply(GRANT.threat, MALWARE[15:], propose_for_each_row(GRANT, MALWARE[15:], columns, values)).X
    assert made[:, 13:].all()
