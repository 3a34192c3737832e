"""A file's cells reach a model as pandas would give them, and a frame's as they are."""

import io
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.table_checks import cells, read, said

from redan.core.errors import InputError
from redan.data import align, read_table, table_from, write_table
from redan.data.cells import to_numbers
from redan.data.memory import inputs_from
from redan.data.values import MISSING, PANDAS_NA, Vocabulary, cells_by_value, number_from_text

TEXTS = [*sorted(PANDAS_NA), "tcp", " tcp", "tcp ", "TCP", "na", "none", " NA", "?", "-", " ", "01", "1e3"]


def given(table, names, width=None, **options):
    """What a model with these inputs is handed."""
    table, source = align(table, names, width, **options)
    return [[row[at] for at in source] for row in cells(table)]


def restored(table, column):
    """A text column's cells, as a model is handed them."""
    by_value = cells_by_value(table.categories[column], table.originals.get(column, {}))
    places = [table.position[f"{column}={value}"] for value in by_value]
    return [list(by_value.values())[at] for at in table.X[:, places].argmax(axis=1)]


def test_the_spellings_of_a_missing_cell_are_those_of_pandas():
    assert pd._libs.parsers.STR_NA_VALUES == PANDAS_NA


@pytest.mark.parametrize(
    "last_line", ["", 'label,"quoted",\n'.replace("label", "1")], ids=["polars", "python"]
)
def test_text_in_a_csv_file(tmp_path, last_line):
    content = "label,proto,n\n" + "".join(f"1,{text},2\n" for text in TEXTS * 3) + last_line
    expected = pd.read_csv(io.StringIO(content))["proto"].tolist()
    assert list(map(repr, restored(read(tmp_path, content), "proto"))) == list(map(repr, expected))


def test_numbers_in_a_csv_file(tmp_path):
    numbers = [*sorted(PANDAS_NA), "inf", "-Infinity", "+INF", " 2.5", "007", "1e3", "-0.125", "1e-320"]
    content = "n,flag,label\n" + "".join(f"{number},TRUE,1\n{number},false,0\n" for number in numbers)
    expected = pd.read_csv(io.StringIO(content))[["n", "flag"]].to_numpy(float)
    np.testing.assert_array_equal(read(tmp_path, content).X, expected)


def test_one_cell_and_a_whole_column_are_read_alike():
    texts = [*TEXTS, *MISSING, "Infinity", "-inf", "True", "1_0", "\N{MINUS SIGN}2", "٣", ".5", "0x1", "1,2"]
    numbers, stray = to_numbers(pl.Series(texts))
    expected = [None if bad else math.nan if n is None else n for n, bad in zip(numbers, stray, strict=True)]
    assert list(map(repr, map(number_from_text, texts))) == list(map(repr, expected))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".npz", ".svm"])
def test_infinities_are_written_and_read_back(tmp_path, suffix):
    write_table(table_from([[np.inf, 2.0], [-np.inf, 3.0]], [0, 1]), tmp_path / f"t{suffix}")
    assert cells(read_table(tmp_path / f"t{suffix}")) == [[np.inf, 2], [-np.inf, 3]]


@pytest.mark.parametrize(
    "column",
    [
        ["a", None, math.nan, "", pd.NA, "None", "NA", " a"],
        ["a", None],
        ["a", ""],
        ["a", math.nan],
        ["a", 7, 2.5, True],
    ],
)
def test_the_cells_of_an_object_column_are_kept(column):
    table = table_from(pd.DataFrame({"c": pd.Series(column, dtype=object)}))
    assert list(map(repr, restored(table, "c"))) == list(map(repr, column))


def test_a_null_and_an_empty_string_differ_in_polars():
    assert restored(table_from(pl.DataFrame({"c": ["a", None, ""]})), "c") == ["a", None, ""]


def test_a_models_other_categories_get_values_of_their_own():
    by_value = cells_by_value(["", "1"], {"": None}, [None, math.nan, "", "1", 1, "x"])
    assert repr(by_value) == repr({"": None, '""': "", "1": "1", "<1>": 1, "<NaN>": math.nan, "x": "x"})


@pytest.mark.parametrize("dtype", ["category", object, "string"])
def test_strings_that_look_like_numbers_keep_their_spelling(dtype):
    table = table_from(pd.DataFrame({"c": pd.Series(["01", "1.0", "1e3", "1", "NA"], dtype=dtype)}))
    assert given(table, ("c=01", "c=1.0", "c=1000", "c=NA")) == [
        [1, 0, 0, 0],
        [0, 1, 0, 0],
        [0, 0, 0, 0],
        [0, 0, 0, 0],
        [0, 0, 0, 1],
    ]


def test_numeric_strings_are_numbers_to_a_model_that_says_so_and_refused_for_a_function():
    table = table_from(pd.DataFrame({"c": ["01", "2.5"]}))
    assert given(table, ("c",)) == [[1], [2.5]]
    with pytest.raises(InputError, match="numbers as strings in 'c'"):
        align(table, None, None)


def test_a_placeholder_among_numbers_is_a_category_to_a_model_that_knows_it(tmp_path):
    table = read(tmp_path, "c,label\n0,1\n?,1\n,0\n1,0\n")
    assert given(table, ("c",)) == [[0], [None], [None], [1]]
    assert given(table, ("c=", "c=0", "c=?")) == [[0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]]


def test_codes_with_many_words_among_them_are_text(tmp_path):
    table = read(tmp_path, "service,label\n" + "80,1\n443,0\n080,0\nssh,1\n" * 5)
    assert table.categories == {"service": ("080", "443", "80", "ssh")}


def test_the_names_that_get_dummies_and_lightgbm_make(tmp_path):
    table = read(tmp_path, "c,label\nweb app,1\nNA,0\n_x,0\n")
    assert given(table, ("c_web_app", "c_nan", "c__x")) == np.eye(3).tolist()


@pytest.mark.parametrize(
    "column",
    [
        np.array([2**53 + 1, 2]),
        np.array([2**63 + 1, 2], np.uint64),
        pd.array([-(2**53) - 1, None], "Int64"),
        pd.Series([2**53 + 1, None], dtype=object),
    ],
)
def test_integers_that_float64_would_round_are_refused_if_the_model_reads_them(column):
    table = table_from(pd.DataFrame({"big": column, "n": [3, 2**53 - 1]}))
    assert given(table, ("n",)) == [[3], [2**53 - 1]]
    with pytest.raises(InputError, match=r"2\*\*53 or more in 'big'"):
        align(table, ("n", "big"), None)


def test_values_that_the_model_never_saw_are_counted(tmp_path):
    table = read(tmp_path, "proto,label\ntcp,1\nUDP,0\nUDP,0\nudp ,1\n")
    for names, unknown in [(("proto=tcp", "proto=udp"), ()), (table.names, ("proto=UDP", "proto=udp "))]:
        aligned = align(table, names, None, unknown=unknown)[0]
        assert aligned.unseen == {"proto=UDP": 2, "proto=udp ": 1}
        assert "does not know, in 3 cells: 'proto=UDP', 'proto=udp '" in said(aligned)


def test_a_column_that_is_padded_throughout_is_refused_for_a_model_that_knows_it_trimmed(tmp_path):
    with pytest.raises(InputError, match="only with other padding"):
        align(read(tmp_path, "label,proto\n1, tcp\n0, udp\n"), ("proto=tcp", "proto=udp"), None)


def test_redans_own_models_read_text_as_they_were_trained(tmp_path):
    """Release 0.2.0 trimmed text, and took `NA` and `null` for values."""
    table = read(tmp_path, "c,label\n upx ,1\nupx,1\nNA,0\nnull,0\n,0\nnew,1\n")
    names = ("c=", "c=NA", "c=null", "c=upx")
    assert [row.index(1) if 1 in row else None for row in given(table, names, own_model=True)] == [
        *(3, 3, 1, 2, 0),
        None,
    ]


@pytest.mark.parametrize("own_model", [False, True])
def test_a_frame_and_a_single_cell_are_matched_alike(own_model):
    known = ["", "80", "tcp", "udp"]
    column = ["tcp", "UDP", " udp", "NA", "80", "80.0", None]
    X = inputs_from(pl.DataFrame({"c": column}), tuple(f"c={v}" for v in known), None, own_model=own_model)
    expected = [Vocabulary(known, own_model=own_model).match(cell) for cell in column]
    assert [known[row.argmax()] if row.any() else None for row in X] == expected
