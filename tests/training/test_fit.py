import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import redan
from redan.core.errors import InputError
from redan.data import table_from
from redan.models.saved import open_model
from redan.training import prepare
from redan.training.fit import fit, train
from redan.training.kinds import KINDS

every_kind = pytest.mark.parametrize("kind", KINDS)
numeric_kinds = pytest.mark.parametrize(
    "kind", [name for name, kind in KINDS.items() if not kind.binary_only]
)


def heavy_flows(rows=1200):
    """Columns over nine orders of magnitude, with missing and infinite cells. Small values decide."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=rows)
    X = np.exp(rng.normal(np.outer(y, [2.5, -2.5, 0, 0]), [0.6, 0.6, 3, 1])) * [1e3, 1e-3, 1e5, -1]
    X[rng.random(rows) < 0.01, :2] *= 1e4
    X[rng.random(X.shape) < 0.02] = np.nan
    X[5, 2] = np.inf
    return table_from(np.column_stack([X, rng.integers(2, size=rows), np.full(rows, 7)]), y)


def thin_apps(rows=400, width=20_000, values=1):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=rows)
    columns = np.hstack(
        [rng.integers(width, size=(rows, 4)), rng.integers(10, size=(rows, 8)) + 9 * y[:, None]]
    )
    X = sparse.csr_array(
        (np.ones(columns.size), (np.repeat(np.arange(rows), 12), columns.ravel())), (rows, width)
    )
    X.data = np.minimum(X.data, values)
    return table_from(X, y)


@numeric_kinds
def test_heavy_tails_and_missing_cells_train_well(kind, tmp_path):
    table = heavy_flows()
    before = table.X.copy()
    trained = train(table, kind, refit=False)
    assert trained.metrics.detection > 0.9 and trained.metrics.false_positives < 0.1
    assert np.array_equal(table.X, before, equal_nan=True)
    trained.model.save(tmp_path / "m.redan")
    rows = table.X[10:]
    assert np.array_equal(
        open_model(tmp_path / "m.redan").decision_function(rows), trained.model.decision_function(rows)
    )


@every_kind
@pytest.mark.parametrize("values", [1, 9])
def test_sparse_rows_stay_sparse_and_mean_the_same_when_dense(kind, values, monkeypatch):
    if kind == "lstm":
        monkeypatch.setattr("redan.training.learners.lstm.MOST_STEPS", 8)
    table = thin_apps(values=values)
    if KINDS[kind].binary_only and values > 1:
        with pytest.raises(InputError, match="reads 0/1 features"):
            train(table, kind)
        return
    trained = train(table, kind, refit=False)
    assert trained.metrics.auc > 0.95
    rows = table.X[:20]
    scores = trained.model.decision_function
    assert scores(rows.toarray()) == pytest.approx(scores(rows))


def test_a_wide_table_is_never_made_dense():
    table = thin_apps(2000, 58_975)
    fit(thin_apps(), "linear")
    tracemalloc.start()
    fit(table, "linear")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 58_975 / 4


@numeric_kinds
def test_the_smallest_table_trains(kind):
    X = np.column_stack([np.arange(8.0), np.arange(8) % 2])
    assert train(table_from(X, np.arange(8) >= 4), kind).model.predict(X)[[0, -1]].tolist() == [0, 1]


def test_a_forest_does_not_flag_a_tied_vote():
    from sklearn.ensemble import RandomForestClassifier

    rng = np.random.default_rng(0)
    X, y, fresh = rng.random((60, 4)), rng.integers(2, size=60), rng.random((2000, 4))
    library = RandomForestClassifier(random_state=0).fit(X, y)
    assert (library.predict_proba(fresh)[:, 1] == 0.5).any()
    assert np.array_equal(fit(table_from(X, y), "forest").predict(fresh), library.predict(fresh))


def test_a_column_that_never_varied_gets_no_weight():
    table = heavy_flows(200)
    model, rows = fit(table, "mlp"), table.X[10:]
    assert np.array_equal(model.predict_proba(rows), model.predict_proba(rows + np.eye(6)[5]))


def test_a_wrong_fold_is_caught_before_saving(monkeypatch):
    fold = prepare.AffineScaling.fold
    monkeypatch.setattr(
        prepare.AffineScaling, "fold", lambda self, form: fold(replace(self, centre=0 * self.centre), form)
    )
    with pytest.raises(InputError, match="disagrees with its own library"):
        fit(heavy_flows(200), "linear")


def test_the_recipe_builds_the_same_model_again():
    table = heavy_flows(200)
    model = fit(table, "mlp", {"hidden_layer_sizes": [8]}, seed=3)
    again = fit(table, model.recipe["kind"], model.recipe["settings"], seed=model.recipe["seed"])
    assert again.pack() == model.pack()


def test_refitting_uses_every_row_and_keeps_the_held_out_figures():
    table = heavy_flows(200)
    whole, part = train(table, "linear"), train(table, "linear", refit=False)
    assert (whole.model.recipe["rows"], part.model.recipe["rows"]) == (200, 150)
    assert whole.metrics == part.metrics


def test_a_mistyped_kind_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'xgboost'"):
        fit(heavy_flows(50), "xgbost")


def test_ctrl_c_gives_no_half_trained_network(monkeypatch):
    def interrupt(*_):
        if len(calls) == 3:
            raise KeyboardInterrupt
        calls.append(1)

    calls = []
    monkeypatch.setattr("sklearn.neural_network.MLPClassifier._update_no_improvement_count", interrupt)
    X = np.random.default_rng(0).random((60, 5)) < 0.5
    with pytest.raises(KeyboardInterrupt):
        fit(table_from(X, X[:, 0]), "mlp")


def test_a_model_that_guessed_the_index_base_refuses_a_file_that_counts_from_zero(tmp_path):
    rng = np.random.default_rng(0)
    lines = [f"{k % 2} 1:{rng.normal(k % 2)} 2:{rng.random()} 3:1\n" for k in range(80)]
    (tmp_path / "train.svm").write_text("".join(lines))
    (tmp_path / "new.svm").write_text("1 0:1 1:2\n")
    model = redan.train(tmp_path / "train.svm", model="linear", test_out=tmp_path / "test.svm").model
    redan.predict(model, tmp_path / "test.svm")
    with pytest.raises(redan.InputError, match="start at 0"):
        redan.predict(model, tmp_path / "new.svm")


def test_predict_takes_the_malicious_classes_without_labels():
    from sklearn.tree import DecisionTreeClassifier

    X = np.eye(3)
    model = DecisionTreeClassifier().fit(X, [0, 1, 2])
    assert redan.predict(model, X, malicious="1").rows["flagged"].to_list() == [0, 1, 0]
