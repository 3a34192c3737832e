"""A table records the type in which its container held each number."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from redan.data import read_table, table_from

TYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64"]
CELLS = np.array([[0, 1, 1], [1, 0, 3]])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_containers_state_their_type(container, dtype):
    table = table_from(container(CELLS.astype(dtype)))
    assert [table.dtypes[name] for name in table.names] == [np.dtype(dtype)] * 3
    assert not table.parsed
    np.testing.assert_array_equal(table.X, CELLS.astype(dtype))


def test_sparse_matrices_state_their_type():
    assert set(table_from(sparse.coo_array(CELLS.astype("int16"))).dtypes.values()) == {np.dtype("int16")}


def test_each_column_of_a_frame_keeps_its_own_type():
    frame = pd.DataFrame(
        {
            "a": np.float16([0.1, 2]),
            "b": pd.array([1, None], "Int32"),
            "c": pd.array([True, None], "boolean"),
            "d": pd.Categorical([3, 7]),
            "e": pd.array([0.1, None], "Float32"),
            "text": ["x", "y"],
        }
    )
    expected = {"a": "float16", "b": "int32", "c": "bool", "d": "int64", "e": "float64"}
    assert table_from(frame).dtypes == expected


def test_typed_files_state_types_and_text_does_not(tmp_path):
    frame = pl.DataFrame({"a": np.float32([0, 1]), "b": np.int8([4, 5]), "label": [0, 1]})
    frame.write_parquet(tmp_path / "t.parquet")
    frame.write_csv(tmp_path / "t.csv")
    np.savez(tmp_path / "t.npz", X=CELLS.astype("float16"), y=[0, 1])
    parquet, csv, npz = (read_table(tmp_path / f"t.{suffix}") for suffix in ("parquet", "csv", "npz"))
    assert (parquet.dtypes["a"], parquet.dtypes["b"], parquet.parsed) == ("float32", "int8", False)
    assert (npz.dtypes["f2"], npz.parsed) == ("float16", False)
    assert (csv.dtypes, csv.parsed) == ({}, True)
