import numpy as np
import polars as pl
import pytest
from scipy import sparse
from support.hardening_tables import apps

import redan
from redan.data import table_from
from redan.training.leakage import find_leaks, select_columns
from redan.training.synthetic import synthetic_apps

ROWS = 900
X, Y = apps(ROWS)
HONEST = pl.DataFrame(X, [f"call{j}" for j in range(X.shape[1])])


def text(cells):
    return pl.Series([cell or None for cell in cells.tolist()], dtype=pl.String)


def by_blocks(rng):
    """A row number in four joined files, two of each class."""
    return np.argsort(np.argsort(Y + 2 * rng.integers(2, size=ROWS) + rng.random(ROWS) / 2))


LEAKS = {
    "copy": lambda rng: Y,
    "inverted": lambda rng: 1 - Y,
    "flipped": lambda rng: Y ^ (rng.random(ROWS) < 0.04),
    "jittered": lambda rng: Y + rng.normal(0, 0.25, ROWS),
    "ratio": lambda rng: np.where(Y, rng.uniform(0.1, 1, ROWS), rng.uniform(0, 0.05, ROWS)),
    "codes": lambda rng: np.where(Y, rng.choice([1, 5, 9], ROWS), rng.choice([3, 7], ROWS)),
    "placeholder": lambda rng: np.where(Y, rng.normal(0, 1, ROWS), 0),
    "empty number": lambda rng: np.where(Y * (rng.random(ROWS) < 0.7), rng.random(ROWS), np.nan),
    "empty text": lambda rng: text(np.where(Y * (rng.random(ROWS) < 0.7), rng.choice(["a", "b"], ROWS), "")),
    "text": lambda rng: text(
        np.where(Y, rng.choice(["adware", "spy"], ROWS), rng.choice(["game", "tool"], ROWS))
    ),
    "few families named": lambda rng: text(
        np.where(Y * (rng.random(ROWS) < 0.3), rng.choice(list("abcdefgh"), ROWS), "")
    ),
    "family or none": lambda rng: text(
        np.where(Y * (rng.random(ROWS) < 0.65), rng.choice(list("abcdefgh"), ROWS), "none")
    ),
    "row order": by_blocks,
}


def with_leak(kind):
    return HONEST.with_columns(extra=pl.Series(LEAKS[kind](np.random.default_rng(5))))


@pytest.mark.parametrize("kind", LEAKS)
def test_a_column_that_follows_the_label_is_found_under_any_name(kind):
    assert list(find_leaks(table_from(with_leak(kind), Y))) == ["extra"]


def test_leaks_do_not_hide_each_other():
    rng = np.random.default_rng(5)
    frame = HONEST.with_columns(pl.Series(f"x {kind}", make(rng)) for kind, make in LEAKS.items())
    assert list(find_leaks(table_from(frame, Y))) == [f"x {kind}" for kind in LEAKS]


@pytest.mark.parametrize("noise", [0.08, 0.1])
def test_a_copy_of_the_label_with_much_noise_is_found(noise):
    copy = Y ^ (np.random.default_rng(0).random(ROWS) < noise)
    assert list(find_leaks(table_from(HONEST.with_columns(extra=pl.Series(copy)), Y))) == ["extra"]


def test_copies_of_the_label_are_found_though_they_are_most_of_the_columns():
    rng = np.random.default_rng(0)
    engines = {f"engine{k}": pl.Series(Y ^ (rng.random(ROWS) < 0.03)) for k in range(50)}
    assert list(find_leaks(table_from(HONEST.with_columns(**engines), Y))) == list(engines)


def test_a_one_hot_family_is_found():
    family = np.random.default_rng(0).integers(8, size=ROWS)
    columns = {f"kind_{k}": pl.Series(Y * (family == k)) for k in range(8)}
    assert list(find_leaks(table_from(HONEST.with_columns(**columns), Y))) == list(columns)


def test_a_field_of_a_virustotal_report_is_found_though_it_is_weak():
    counts = pl.Series(np.random.default_rng(0).poisson(5 - Y))
    assert list(find_leaks(table_from(HONEST.with_columns(times_submitted=counts), Y))) == ["times_submitted"]


def test_a_copy_of_the_label_is_found_in_a_small_table():
    y = np.arange(60) % 2
    honest = np.random.default_rng(0).normal(size=(60, 6)) + 1.5 * y[:, None]
    assert list(find_leaks(table_from(np.column_stack([honest, y]), y))) == ["f6"]


def test_a_leak_is_found_in_a_sparse_table():
    assert list(find_leaks(table_from(sparse.csr_array(np.column_stack([X, Y])), Y))) == ["f40"]


def test_a_strong_feature_whose_errors_show_in_other_columns_is_kept():
    # The benign apps that have it are one of the families that `apps` draws, which
    # is known by other features too.
    family = (Y == 0) & (np.random.default_rng(1).integers(12, size=ROWS) == 6)
    assert 0.07 < family.sum() / (Y == 0).sum() < 0.14
    assert not find_leaks(table_from(HONEST.with_columns(extra=pl.Series(Y | family)), Y))


def test_easy_tables_keep_every_column():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(ROWS, 5))
    assert not find_leaks(table_from(noise + 6 * Y[:, None], Y))
    assert not find_leaks(table_from(noise, noise[:, 0] > 0))
    assert not find_leaks(table_from(synthetic_apps()))


def test_patterns_drop_and_vouch():
    table = table_from(with_leak("text"), Y)
    selection = select_columns(table, drop=["call1*", "call2"], keep=["call10", "ext*"])
    assert set(selection.left_out) == {"call1", "call2", *(f"call{j}" for j in range(11, 20))}
    assert "extra=spy" in selection.table.names


@pytest.mark.parametrize(
    ("options", "words"),
    [({"drop": "cal1"}, "matches no"), ({"keep": "z*"}, "matches no"), ({"drop": "*"}, "no feature left")],
)
def test_a_useless_pattern_is_refused(options, words):
    with pytest.raises(redan.InputError, match=words):
        select_columns(table_from(HONEST, Y), **options)


def test_training_gives_the_model_of_the_table_without_the_leak():
    trained = redan.train(with_leak("empty text"), Y, model="linear")
    assert trained.model.pack() == redan.train(HONEST, Y, model="linear").model.pack()
    assert "Left out 'extra', which gives the label away: it is empty in 100% of the benign" in " ".join(
        trained.notes
    )


def test_a_model_of_unnamed_columns_takes_the_leak_and_ignores_it():
    model = redan.train(np.column_stack([X, Y]), Y, model="linear").model
    scores = model.decision_function(np.column_stack([X, Y]))
    assert np.array_equal(scores, model.decision_function(np.column_stack([X, 1 - Y])))


@pytest.mark.parametrize("like", [False, True])
def test_hardening_ignores_a_leak_that_the_rules_name(like):
    frame = with_leak("ratio")
    rules = {
        "default": "none",
        "features": [
            {"match": ["call*"], "allow": "increase", "binary": True},
            {"names": ["extra"], "allow": "none"},
        ],
    }
    own = redan.train(frame, Y, model="linear", keep="extra").model if like else None
    model = redan.harden(frame, Y, rules=rules, budget=2, fpr=0.05, method="monotone", like=own, refit=False)
    assert list(model.left_out) == ["extra"]
    assert np.array_equal(model.predict_proba(frame), model.predict_proba(frame.with_columns(extra=0.0)))
    assert redan.audit(model, frame, Y, rules=rules, budget=2, limit=20).summary["proven"] > 0
