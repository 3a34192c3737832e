from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from support.hardening_tables import apps

import redan
from redan.core.errors import InputError
from redan.data import table_from
from redan.defenses.harden import HardenOptions, harden_table
from redan.defenses.pools import networks, recipes
from redan.defenses.pools.cuts import recut
from redan.defenses.pools.members import MemberTrainer
from redan.defenses.pools.recipes import commit, strategy
from redan.defenses.task import Task
from redan.models.detector import Options
from redan.models.forms import Dense, Layer, Linear, Lowered, Pool
from redan.rules.resolve import resolve
from redan.rules.schema import Rules

CLEAN = np.array([98.0, 96, 92])
ATTACKED = np.array([[10.0, 70, 60], [60, 20, 70], [70, 60, 40]])


@pytest.fixture(scope="module", autouse=True)
def small_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(networks, "STEPS", 60)
        yield


def workshop(X, y):
    table = table_from(X, y)
    threat = resolve(Rules(default="both"), table, "the rules")
    return MemberTrainer(Task(table, threat, 8.0, 0.05, np.arange(X.shape[1])), 0.05)


@pytest.fixture(scope="module")
def shop():
    return workshop(*apps(600))


@pytest.mark.parametrize(
    ("alpha", "mix", "value"),
    [
        (0, (1, 0, 0), 98),
        (0.1, (0.4, 0.6, 0), 91.12),
        (0.5, (0.25, 0.25, 0.5), 73.5),
        (1, (0.25, 0.25, 0.5), 52.5),
    ],
)
def test_the_game_has_its_known_solutions(alpha, mix, value):
    found, worth = strategy(CLEAN, ATTACKED, alpha)
    assert found == pytest.approx(mix, abs=1e-7) and worth == pytest.approx(value)


def test_a_general_sum_game_settles_ties_for_the_defender():
    found, worth = commit(np.array([[2.0, 4], [1, 3]]), np.eye(2))
    assert found == pytest.approx([0.5, 0.5]) and worth == pytest.approx(3.5)


def test_the_joined_network_answers_as_its_most_confident_member():
    rng = np.random.default_rng(0)
    members = [
        Dense(
            (
                Layer(rng.normal(size=(6, units)), rng.normal(size=units), "relu"),
                Layer(rng.normal(size=(units, 3)), rng.normal(size=3), "relu"),
                Layer(rng.normal(size=(3, 1)), rng.normal(size=1)),
            )
        )
        for units in (4, 5, 6, 7)
    ]
    X = rng.normal(size=(500, 6))
    logits = np.array([member.margin(X) for member in members])
    surest = np.abs(logits).argmax(axis=0)
    verdicts = logits[surest, np.arange(len(X))] > 0
    assert len(set(surest)) > 2 and 0 < verdicts.mean() < 1
    assert np.array_equal(networks.most_confident(members).margin(X) > 0, verdicts)


@pytest.mark.parametrize(("policy", "quorum"), [("vote", 1), ("vote", 3), ("draw", 1)])
def test_recut_keeps_the_rate_on_these_rows_or_on_new_ones(policy, quorum):
    rng = np.random.default_rng(0)
    members = tuple(Linear(Layer(np.eye(4)[:, [k]], np.zeros(1))) for k in range(4))
    pool = Lowered(Pool(members, np.zeros(4), np.ones(4, int), policy, quorum))

    def rate(lowered, X):
        return np.mean(lowered.score(X) if policy == "draw" else lowered.score(X) > 0.5)

    samples = rng.normal(size=(300, 199, 4))
    assert 0.025 < rate(recut(pool, samples[0], 0.05, conformal=False), samples[0]) <= 0.05
    rates = [rate(recut(pool, benign, 0.05), rng.normal(size=(1000, 4))) for benign in samples]
    assert 0.025 < np.mean(rates) <= 0.05 + 2 * np.std(rates) / np.sqrt(len(rates))


SHAPES = {
    "deepmtd": ("vote", [1] * 20, 8),
    "morphence": ("turns", [1] * 3, 1),
    "stratdef-variety-ranked": ("draw", [4, 3, 2, 1], 1),
    "stratdef-variety-uniform": ("draw", [1] * 4, 1),
    "stratdef-best-ranked": ("draw", [5, 4, 3, 2, 1], 1),
    "stratdef-best-uniform": ("draw", [1] * 5, 1),
    "majority": ("vote", [1] * 4, 2),
    "veto": ("vote", [1] * 4, 1),
}


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_each_defense_has_its_shape_and_detects(shop, name):
    form, (X, y) = recipes.RECIPES[name][1](shop), apps(400, seed=1)
    lowered = shop.bits.widened(form)
    flagged = lowered.score(X) > 0 if name == "nn-at" else recut(lowered, X[y == 0], 0.05).score(X) > 0.5
    assert np.mean(flagged == y) > 0.85
    if name in SHAPES:
        assert (form.policy, form.tickets.tolist(), form.quorum) == SHAPES[name]
        assert len({member.margin(shop.X).tobytes() for member in form.members}) == len(form.members)
    elif name != "nn-at":
        assert form.policy == "draw" and form.total == pytest.approx(recipes.TICKETS, abs=3)


def test_adversarial_examples_keep_the_budget_and_are_learnt(shop):
    examples, malware = shop.examples, shop.X[shop.y == 1]
    assert len(examples) > 20
    assert (np.abs(examples[:, None] - malware).sum(axis=2).min(axis=1) <= 8).all()
    assert not np.all([member.flags(examples) for member in shop.vanilla], axis=0).any()
    attacks = np.vstack(shop.vanilla_attacks)
    assert (recipes.nn_at(shop).margin(attacks) > 0).mean() > shop.vanilla[1].flags(attacks).mean() + 0.1


def test_sparse_rows_stay_sparse():
    X, y = apps(400)
    rare = np.random.default_rng(0).random((len(y), 500)) < 0.01
    thin = workshop(sparse.csr_array(np.hstack([X, rare])), y)
    assert sparse.issparse(thin.X) and sparse.issparse(thin.examples)
    for name in ("morphence", "veto"):
        assert (
            np.mean((recipes.RECIPES[name][1](thin).margin(thin.validation[0]) > 0.5) == thin.validation[1])
            > 0.8
        )


@pytest.mark.parametrize("method", ["morphence", "deepmtd"])
def test_a_pool_is_hardened_saved_and_audited_like_any_model(method, tmp_path):
    X, y = apps(700, width=24)
    model = redan.harden(X, y, method=method, budget=2, fpr=0.05, refit=False, jobs=1)
    model.save(tmp_path / "pool.redan")
    new, labels = apps(2000, seed=2, width=24)
    flagged = redan.load(tmp_path / "pool.redan").predict(new)
    assert flagged[labels == 0].mean() < 0.1 and flagged[labels == 1].mean() > 0.8

    rows, after = model.held_out, model.report.record["after"]
    result = redan.audit(tmp_path / "pool.redan", X[rows], y[rows], budget=2, jobs=1)
    assert set(result.rows["attack"].drop_nulls()) == {"pool-search"}
    assert result.summary["proven"] == after["proven"][model.report.record["budgets"].index(2)][0] > 0
    assert ("mean_chances" in result.summary) == (method == "morphence")
    with pytest.raises(InputError, match="cannot hold a pool"):
        model.export(tmp_path / "pool.onnx")


def test_an_export_is_refused_before_any_training():
    def progress(*_):
        raise AssertionError("training began")

    wishes = HardenOptions(2, 0.05, "veto", export=Path("pool.onnx"))
    with pytest.raises(InputError, match="cannot hold a pool"):
        harden_table(table_from(*apps(300)), None, wishes, Options(), progress)
