import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from support.table_checks import assert_same, cells

from redan.core.arrays import to_dense
from redan.core.errors import InputError
from redan.data import Labels, table_from, to_frame
from redan.data.memory import inputs_from

BITS = np.array([[0, 1, 0], [1, 1, 0]])
COLUMNS = {"n": [3, 4], "proto": ["tcp", None], "x": [0.5, None], "on": [True, False], "sha256": ["ab", "cd"]}


def sparse_frame(X):
    pytest.importorskip("scipy", "1.16.1", "the latest pandas refuses to convert with an older SciPy")
    return pd.DataFrame(X).astype(pd.SparseDtype(int, 0))


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.float32,
        np.bool_,
        lambda X: X.astype(object),
        pd.DataFrame,
        sparse.csc_matrix,
        sparse.coo_array,
        sparse.lil_array,
        sparse.dok_array,
        sparse_frame,
    ],
)
def test_forms_of_unnamed_data(form):
    table = table_from(form(BITS), [0, 1])
    assert (table.names, table.named, table.X.dtype) == (("f0", "f1", "f2"), False, np.uint8)
    assert cells(table) == BITS.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_neither_copied_nor_tidied(dtype):
    X = np.array([[np.inf, 0.1], [np.nan, 2]], dtype)
    X.flags.writeable = False
    assert table_from(X, [0, 1]).X is X


def test_untidy_sparse_input_is_left_as_it_is():
    X = sparse.csr_matrix(([5.0, 0.0, 1.0, 2.0], [2, 1, 0, 0], [0, 2, 4]), shape=(2, 3))
    table = table_from(X)
    assert (X.data.tolist(), X.indices.tolist()) == ([5, 0, 1, 2], [2, 1, 0, 0])
    assert (cells(table), table.X.nnz) == ([[0, 0, 5], [3, 0, 0]], 2)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS, index=[9, 2]),
        pd.DataFrame(COLUMNS).convert_dtypes().astype({"proto": "category"}),
        pl.DataFrame(COLUMNS).cast({"proto": pl.Categorical}),
        pl.DataFrame(COLUMNS).to_dicts(),
    ],
)
def test_frames(frame):
    table = table_from(frame, [1, 0])
    assert table.names == ("n", "proto=", "proto=tcp", "x", "on")
    assert cells(table) == [[3, 0, 1, 0.5, 1], [4, 1, 0, None, 0]]
    assert_same(table_from(to_frame(table.X, table.names, table.categories), table.y), table)
    assert table.side.columns == ["sha256"]


def test_a_frame_brings_its_own_labels():
    frame = pl.DataFrame({"a": [2, 3, 4], "label": [1, 0, -1]})
    assert (len(table_from(frame)), table_from(frame).y) == (3, None)
    assert table_from(frame, need_labels=True).y.tolist() == [1, 0]
    assert table_from(frame[:2]).y.tolist() == [1, 0]
    assert table_from(frame, [0, 0, 1]).names == ("a",)


def test_a_feature_may_be_called_y():
    frame = pl.DataFrame({"x": [0, 1, 1], "y": [1, 0, 1]})
    assert table_from(frame, [0, 0, 1]).names == ("x", "y")
    assert table_from(frame, [1, 0, 1]).names == ("x",)


@pytest.mark.parametrize(
    "y",
    [[False, True], [0.0, 1.0], [[0], [1]], ["Benign", "Malware"], pd.Series(["B", "S"], dtype="category")],
)
def test_forms_of_labels(y):
    assert table_from(BITS, y).y.tolist() == [0, 1]


def test_a_third_label_is_not_benign_unasked():
    table = table_from(np.eye(4), [1, -1, 0, np.nan])
    assert (table.rows.tolist(), table.skipped) == ([0, 2], {"unlabelled": 2})
    with pytest.raises(InputError, match="not plain"):
        table_from(np.eye(3), [0, 1, 2])
    assert table_from(np.eye(3), [0, 1, 2], Labels(benign=("0",))).y.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.ones(3), None, "reshape"),
        ([[1, 2], [3]], None, "equal length"),
        (np.ones((0, 3)), None, "no rows"),
        (np.ones((2, 0)), None, "no feature"),
        (BITS * 1j, None, "real numbers"),
        (BITS, [1], "2 rows but y has 1"),
        (BITS, np.eye(2), "one label for each row"),
    ],
)
def test_bad_input(X, y, message):
    with pytest.raises(InputError, match=message):
        table_from(X, y)


def test_no_heavy_library_is_imported():
    code = "import sys, redan.data as d; d.table_from([[1, 2]], [1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"pandas", "sklearn", "numba", "pyarrow"}.isdisjoint(loaded.split())


def test_strings_are_text_even_if_most_of_them_are_numbers():
    frame = pd.DataFrame({"service": ["80", "443", "ssh"]})
    assert table_from(frame.astype("category")).categories == {"service": ("443", "80", "ssh")}
    assert table_from(frame).categories == {"service": ("443", "80", "ssh")}
    with pytest.raises(InputError, match="row 2, has '1,200'"):
        table_from(pd.DataFrame({"size": ["80", "443", "1,200"]}))


def test_dicts_that_list_what_a_row_has_read_as_json_lines_do():
    table = table_from([{"a": 1}, {}, {"b": np.int64(1), "a": True}])
    assert table.implicit_zeros and table.names == ("a", "b")
    assert table.X.toarray().tolist() == [[1, 0], [0, 0], [1, 1]]
    with pytest.raises(InputError, match="every row as a dict"):
        table_from([{"a": 1}, [1]])


def test_a_tensor_that_numpy_cannot_view_is_copied():
    """One with gradients is refused by `np.asarray`, as one on a GPU is."""
    torch = pytest.importorskip("torch")
    table = table_from(torch.eye(2, requires_grad=True), torch.tensor([1.0, 0.0], requires_grad=True))
    assert table.X.tolist() == [[1, 0], [0, 1]] and table.y.tolist() == [1, 0]


@pytest.mark.parametrize(
    "names", [None, ("a", "b=x", "c"), ("f0", "f1", "f2"), ("f2", "f0", "f1"), ("f2", "a", "b")]
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array, lambda X: (X > 1).astype(int)])
def test_an_arrays_short_way_to_a_model_gives_the_same_rows(names, form):
    X = form(np.array([[0, 1.5, np.nan], [2, 0, np.inf]], np.float32))
    short, long = inputs_from(X, names, 3), inputs_from(table_from(X), names, 3)
    assert (type(short), short.dtype) == (type(long), long.dtype)
    np.testing.assert_array_equal(to_dense(short), to_dense(long))


def test_a_wide_frame_of_integers_keeps_its_cells(monkeypatch):
    monkeypatch.setattr("redan.core.arrays.BLOCK_CELLS", 64)
    X = np.random.default_rng(0).integers(2, size=(5, 11))
    assert table_from(pd.DataFrame(X)).X.dtype == np.uint8
    X[3, 7] = -300
    np.testing.assert_array_equal(table_from(pd.DataFrame(X)).X, X)
