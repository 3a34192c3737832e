import numpy as np
import pytest
from scipy import sparse

import redan
from redan.data import table_from
from redan.models.training_rows import TrainingRows


def traffic(rows, seed):
    """Rows of which a few are very common and many are rare, as apps and flows are."""
    rng = np.random.default_rng(seed)
    which = rng.zipf(1.2, rows) % 10**6
    return np.column_stack([which % 1000, which // 1000, np.sqrt(which)])


def malicious(X):
    return table_from(X, np.ones(X.shape[0]))


KNOWN = traffic(3_000, 0)
SKETCH = TrainingRows.from_text(TrainingRows.of(malicious(KNOWN)).to_text())


@pytest.mark.parametrize(
    "X",
    [
        KNOWN[::-1],
        KNOWN.astype(np.float32),
        sparse.csr_array(KNOWN),
        KNOWN[:100],
        np.unique(KNOWN, axis=0),
        np.vstack([KNOWN, traffic(9_000, 1)]),
        np.vstack([KNOWN[:1_000], traffic(500, 1)]),
    ],
    ids=["reordered", "float32", "sparse", "subset", "distinct", "superset", "mixture"],
)
def test_the_training_data_is_known_in_any_form(X):
    assert SKETCH.overlap(malicious(X)).is_training_data


@pytest.mark.parametrize("rows", [30, 300, 3_000, 30_000])
def test_fresh_data_passes_though_it_shares_common_rows(rows):
    for seed in range(1, 11):
        fresh = traffic(rows, seed)
        overlap = SKETCH.overlap(malicious(fresh))
        distinct = set(map(tuple, fresh))
        assert overlap.share == pytest.approx(len(distinct & set(map(tuple, KNOWN))) / len(distinct))
        assert not overlap.is_training_data


def test_where_every_row_is_common_only_the_very_table_is_known():
    known, fresh = np.random.default_rng(0).integers(2, size=(2, 500, 4))
    sketch = TrainingRows.of(malicious(known))
    assert sketch.overlap(malicious(known[::-1])).is_training_data
    assert not sketch.overlap(malicious(fresh)).is_training_data


def test_a_sketch_is_bounded_and_still_knows_a_subset():
    X = np.random.default_rng(0).random((20_000, 3))
    sketch = TrainingRows.of(malicious(X[:10_000]), size=200)
    assert len(sketch.to_text()) < 1_400
    assert sketch.overlap(malicious(X[:1_000])).is_training_data
    assert not sketch.overlap(malicious(X[10_000:])).is_training_data


def test_a_saved_model_knows_its_rows_and_not_the_held_out_ones(tmp_path):
    y = np.arange(len(KNOWN)) % 2
    trained = redan.train(KNOWN, y, model="linear", refit=False, out=tmp_path / "m.redan")
    table, sketch = table_from(KNOWN, y), redan.load(tmp_path / "m.redan").training_rows
    assert sketch.overlap(table).is_training_data
    assert sketch.overlap(table.take(trained.split.test)).share == 0


def test_the_hashes_that_files_hold_never_change():
    X = np.array([[1, 0, 1], [0.5, -2, np.nan]])
    assert TrainingRows.of(malicious(X)).hashes.tolist() == [2355920670, 2962129478]
