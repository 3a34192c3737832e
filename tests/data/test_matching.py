import numpy as np
import polars as pl
import pytest
from sklearn.tree import DecisionTreeClassifier
from support.table_checks import cells, read, said

from redan.core.errors import InputError
from redan.data import align, read_table, table_from
from redan.models.detector import Options
from redan.models.inputs import open_inputs

FLOWS = "id,a b,Dport,Size,proto,label\n7,2,80,30,tcp,1\n9,3,53,40,udp,0\n"


def inputs(table, names, width=None, also=()):
    """The aligned table, and what the model would be given."""
    table, source = align(table, names, width, also)
    return table, [[row[at] for at in source] for row in cells(table)]


def test_by_name_in_any_order_and_spelling(tmp_path):
    table, given = inputs(read(tmp_path, FLOWS), (" size", "a_b"))
    assert (table.names, given) == (("Size", "a b"), [[30, 2], [40, 3]])
    assert "Not read by the model: 'proto=tcp', 'proto=udp'" in said(table)


def test_exact_names_win_and_doubt_is_an_error():
    table = table_from(pl.DataFrame({"ab": [2], "AB": [3], "c ": [4], "c": [5]}))
    assert inputs(table, ("AB", "ab", "c", "c_"))[1] == [[3, 2, 5, 4]]
    with pytest.raises(InputError, match="'Ab'"):
        align(table, ("Ab",), None)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Sise", "lacks 1 of the model's columns: 'Sise'. Did you mean 'Size'"),
        ("proto_count", "lacks 1"),
        ("Dport_count", "lacks 1"),
        ("label", "the label column"),
        ("proto", "holds text"),
    ],
)
def test_columns_that_cannot_be_given(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        align(read(tmp_path, FLOWS), ("a b", name), None)


def test_side_columns_are_promoted_with_a_note(tmp_path):
    table, given = inputs(read(tmp_path, FLOWS), ("Dport", "Size", "id=9"))
    assert given == [[80, 30, 0], [53, 40, 1]]
    assert table.categories == {"id": ("7", "9")}
    assert "the model or the rules read them: 'Dport', 'id'" in said(table)


@pytest.mark.parametrize("mark", "=_")
def test_text_columns_take_the_union_of_values(tmp_path, mark):
    table, given = inputs(read(tmp_path, FLOWS), (f"proto{mark}icmp", f"proto{mark}tcp"))
    assert given == [[0, 1], [0, 0]]
    assert table.categories == {"proto": ("icmp", "tcp", "udp")}
    assert set(table.names) == {"proto=icmp", "proto=tcp", "proto=udp"}


def test_a_text_column_whose_values_here_are_all_numbers(tmp_path):
    assert inputs(read(tmp_path, FLOWS), ("Size=30", "Size=big"))[1] == [[1, 0], [0, 0]]


def test_columns_of_the_rules_are_kept_but_never_invented(tmp_path):
    also = ["a b", "Dport", "proto=tcp", "proto=typo", "typo", "label"]
    table, given = inputs(read(tmp_path, FLOWS), ("Size",), also=also)
    assert set(table.names) == {"Size", "a b", "Dport", "proto=tcp", "proto=udp"}
    assert given == [[30], [40]]


def test_by_position(tmp_path):
    table = read(tmp_path, FLOWS.replace(",proto", "").replace(",tcp", "").replace(",udp", ""))
    assert inputs(table, None, 2)[1] == inputs(table, ("f0", "f1"))[1] == [[2, 30], [3, 40]]
    wider, given = inputs(table, None, 4)
    assert given == [[7, 2, 80, 30], [9, 3, 53, 40]]
    assert "'id', 'Dport'" in wider.notes[-1]
    with pytest.raises(InputError, match=r"takes 3 columns.* has 2 features.*'id', 'Dport'"):
        align(table, None, 3)


def test_an_unnamed_table_takes_the_models_names():
    table = table_from(np.array([[2.0, 3.0, 4.0]]))
    assert align(table, ("a", "b", "c"), None)[0].names == ("a", "b", "c")
    assert inputs(table, ("f2", "f0", "f1"))[1] == [[4, 2, 3]]
    for names in [("a", "b"), ("f0", "f1")]:
        with pytest.raises(InputError, match="takes 2 columns"):
            align(table, names, None)


def test_a_feature_list_must_share_a_name_with_the_model(tmp_path):
    table = read(tmp_path, '{"features": ["p::a"], "label": 1}\n', "data.jsonl")
    with pytest.raises(InputError, match="lacks 2"):
        align(table, ("x", "y"), None)
    with pytest.raises(InputError, match="no names"):
        align(table, None, 1)


def test_named_columns_matched_by_position_are_said_to_be():
    named, bare = table_from(pl.DataFrame({"a": [2], "b": [3]})), table_from(np.array([[2, 3]]))
    assert "in its order" in said(align(named, None, 2)[0])
    assert "in its order" in said(align(named, ("f0", "f1"), None)[0])
    assert "in its order" not in said(align(named, ("b", "a"), None)[0]) + said(align(bare, None, 2)[0])


@pytest.mark.parametrize("column", ["f1", "service"])
def test_text_in_a_file_with_no_header_is_matched_by_value(tmp_path, column):
    table = read(tmp_path, "5,ftp,2.5,normal\n6,http,3.5,attack\n")
    first, last = ("f0", "f2") if column == "f1" else ("size", "rate")
    names = (first, f"{column}=http", f"{column}=smtp", last)
    assert table.named
    assert inputs(table, names)[1] == [[5, 0, 0, 2.5], [6, 1, 0, 3.5]]


@pytest.mark.parametrize("width", [3, 4])
def test_a_model_without_names_is_never_handed_redans_own_encoding(tmp_path, width):
    """It may read `proto` one-hot in any order, or as a code in the place of `id`."""
    table = read(tmp_path, "id,a,b,proto,label\n7,2,30,tcp,1\n9,3,40,udp,0\n")
    with pytest.raises(InputError, match=r"how 'proto' of .* must be encoded"):
        align(table, None, width)
    assert inputs(table, None, 2)[1] == [[2, 30], [3, 40]]


def test_a_model_without_names_gets_flows_in_the_callers_order():
    frame = pl.DataFrame({"TotBytes": [90], "Dur": [2], "SrcBytes": [60], "TotPkts": [3]})
    table = table_from(frame.with_columns(Proto=pl.lit("tcp"), State=pl.lit("S")))
    assert inputs(table, None, 4)[1] == [[90, 2, 60, 3]]
    with pytest.raises(InputError, match="must be computed"):
        align(table, None, 8)


@pytest.fixture
def argus_path(tmp_path):
    """Synthetic flows with as many numeric columns as Redan makes features. Large answers are malicious."""
    rng = np.random.default_rng(0)
    names = ["Dur", "Sport", "Dport", "sTos", "dTos", "TotPkts", "TotBytes", "SrcBytes"]
    flows = pl.DataFrame(rng.integers(1, 500, (300, 8)), names, orient="row")
    flows = flows.with_columns(
        label=pl.col("TotBytes") > 250, TotBytes=pl.col("TotBytes") + pl.col("SrcBytes")
    )
    flows.with_columns(Proto=pl.lit("tcp"), State=pl.lit("S")).write_csv(tmp_path / "flows.csv")
    return tmp_path / "flows.csv"


@pytest.mark.parametrize("fitted_on", ["table", "file"])
def test_labels_show_which_columns_a_model_without_names_was_fitted_on(argus_path, fitted_on):
    table = read_table(argus_path)
    X = table.X if fitted_on == "table" else pl.read_csv(argus_path)[:, :8].to_numpy()
    model = DecisionTreeClassifier(random_state=0).fit(X, table.y)
    aligned = open_inputs(model, table, Options())
    np.testing.assert_array_equal(aligned.table.X[:, aligned.source], X)
    with pytest.raises(InputError, match="must be computed"):
        open_inputs(model, table.take(np.flatnonzero(table.y)), Options())
