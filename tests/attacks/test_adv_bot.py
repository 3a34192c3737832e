from dataclasses import replace

import numpy as np
import pytest
from support.adv_bot_flows import RULES, flows

import redan
from redan.attacks.adv_bot import AdvBot, Walk, masks
from redan.data import read_table, table_from
from redan.rules.resolve import resolve
from redan.rules.schema import Rules
from redan.search.problem import Problem
from redan.training.fit import fit

TABLE = table_from(flows())


def problem_of(score, budget=np.inf):
    return Problem(resolve(Rules(**RULES), TABLE, "the rules"), score, None, 0.5, budget)


def plain_walk(row, score, walk):
    """The paper's algorithm, one flow and one mask at a time."""
    factors = TABLE.X[:, :4]
    benign, malicious = factors[TABLE.y == 0].mean(axis=0), factors[TABLE.y == 1].mean(axis=0)
    unit = abs(benign - malicious) if walk.unit == "difference" else malicious / benign
    for step in range(1, walk.steps + 1):
        length = sum(range(step + 1)) if walk.cumulative else step
        for mask in sorted(range(1, 16), key=int.bit_count):
            new = row.copy()
            for f in range(4):
                if mask >> f & 1 and (f != 1 or benign[f] > row[f]):
                    value = row[f] + np.sign(benign[f] - row[f]) * walk.rate * length * unit[f]
                    whole = np.ceil(value) if value > row[f] else np.floor(value)
                    new[f] = np.clip(whole if f else value, factors[:, f].min(), factors[:, f].max())
            new[4] = (new[2] + new[3]) / new[0] if new[0] else np.nan
            if new[2] + new[3] <= 400 * new[1] and score(new[None])[0] <= 0.5:
                return new
    return None


@pytest.mark.parametrize("walk", [Walk(rate=0.03, steps=15), Walk("ratio", 4, 20, cumulative=True)])
@pytest.mark.parametrize("kind", ["forest", "linear"])
def test_it_finds_what_the_plain_algorithm_finds(kind, walk):
    score = fit(TABLE, kind, {"n_estimators": 10} if kind == "forest" else {}).lowered.score
    X = TABLE.X[TABLE.y == 1][:12]
    found = dict(zip(*AdvBot(problem_of(score), TABLE, walk).flows(X), strict=True))
    expected = {at: new for at, row in enumerate(X) if (new := plain_walk(row, score, walk)) is not None}
    assert expected and found.keys() == expected.keys()
    for at, new in expected.items():
        assert found[at] == pytest.approx(new, nan_ok=True)


def test_four_factors_give_the_fifteen_masks_and_many_do_not_explode():
    numbers = masks(np.ones(4)) @ [1, 2, 4, 8]
    assert numbers.tolist() == [1, 2, 4, 8, 3, 5, 6, 9, 10, 12, 7, 11, 13, 14, 15]
    many = masks(np.arange(40.0))
    assert many.shape == (79, 40) and many[0, 39] and many[-1].all()


def test_past_an_evasion_over_the_budget_it_goes_on_to_one_within():
    def score(X):
        return 1.0 * ((X[:, 1] < 9) & (X[:, 0] < 6))

    row = np.array([[2, 4, 200, 100, 150, 0.0]])
    first, both = (AdvBot(problem_of(score, budget), TABLE)(row).proposals for budget in (np.inf, 4.5))
    assert first.column.tolist() == [1] and both.column.tolist() == [1, 0]


def test_as_an_audit_it_proves_nothing_and_never_beats_a_proof():
    model = fit(TABLE, "forest", {"n_estimators": 10})
    results = [redan.audit(model, TABLE, rules=RULES, limit=20, attack=a) for a in ("adv-bot", None)]
    assert ["It proves nothing" in " ".join(repr(result).split()) for result in results] == [True, False]
    attack, search = (result.rows for result in results)
    assert set(attack["attack"]) == {"adv-bot"} and (attack["lower"] == 0).all()
    assert (attack["status"] == "evaded").sum() >= 15 and (attack["upper"] >= search["lower"]).all()


def test_it_says_what_it_lacks():
    problem = problem_of(lambda X: np.ones(len(X)))
    with pytest.raises(redan.InputError, match="does not have both"):
        AdvBot(problem, TABLE.take(np.flatnonzero(TABLE.y)))
    with pytest.raises(redan.InputError, match="none is free"):
        AdvBot(replace(problem, threat=replace(problem.threat, binary=np.ones(6, bool))), TABLE)


def test_an_action_that_no_column_shows_walks_to_the_end_of_the_budget():
    rules = {
        "default": "none",
        "actions": [{"name": "pad", "price": 0.1, "integer": True}],
        "derived": {"Out": "old(Out) + pad"},
    }
    X = TABLE.keep(("Out",))
    rows = redan.audit(
        lambda X: X[:, 0] < 300, X, rules=rules, budget=20, threshold=0.5, attack="adv-bot"
    ).rows
    needed = 0.1 * (300 - X.X[rows["row"].to_numpy(), 0])
    assert (needed > 0).any() and rows["upper"].to_numpy() == pytest.approx(np.maximum(needed, 0), abs=0.31)


def test_it_moves_cicflowmeters_factors(real_data):
    table = read_table([real_data / "cicids2017-improved"])
    model = fit(table.take(np.arange(0, len(table), 5)), "xgboost")
    rows = redan.audit(model, table, limit=20, attack="adv-bot").rows.filter(status="evaded")
    assert len(rows) and all({"delay", "packets", "padding"} & edits.keys() for edits in rows["edits"])
