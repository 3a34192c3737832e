"""NPY, ARFF and Excel files."""

import gzip

import numpy as np
import pytest
import xlsxwriter

from redan.core.errors import InputError
from redan.data import Labels, read_table

X = np.array([[0.1234567890123456, 1e-12], [1e22, np.nan], [3, -4]])
Y = [0, 1, 1]
HEADER = """% Synthetic flows
@RELATION 'my flows'

@attribute 'src bytes' real
@ATTRIBUTE proto{'tcp', udp,'a, \\'b\\''}
@attribute land {'0','1'}
@attribute class {normal,anomaly}
@data
"""
DENSE = "1.5,tcp,0,normal\n% a comment\n?, 'a, \\'b\\'' ,'1',anomaly\n\n0,?,0,\"anomaly\" % another\n"
SPARSE = "{0 1.5}\n{0 ?, 1 'a, \\'b\\'',2 1, 3 anomaly}\n{1 ?,3 anomaly}\n"


def test_two_npy_files_are_rows_and_labels(tmp_path):
    np.save(tmp_path / "rows.npy", X.astype(np.float32))
    np.save(tmp_path / "labels.npy", Y)
    for paths in (tmp_path, [tmp_path / "rows.npy", tmp_path / "labels.npy"]):
        table = read_table(paths)
        np.testing.assert_array_equal(table.X, X.astype(np.float32), strict=True)
        assert table.y.tolist() == Y
        assert not table.named


def test_an_npy_file_may_hold_its_labels(tmp_path):
    np.save(tmp_path / "plain.npy", np.asfortranarray(np.column_stack([X, Y])).astype(">f8"))
    np.save(tmp_path / "records.npy", np.rec.fromarrays([*X.T, Y], names="a,b,label"))
    for name, labels in (("plain.npy", Labels(column="f2")), ("records.npy", Labels())):
        table = read_table(tmp_path / name, labels)
        np.testing.assert_array_equal(table.X, X)
        assert table.y.tolist() == Y
    assert table.names == ("a", "b")


def test_a_bad_npy_file_is_refused(tmp_path):
    path = tmp_path / "X.npy"
    np.save(path, X)
    np.save(tmp_path / "y.npy", Y[:2])
    with pytest.raises(InputError, match="3 rows but y has 2"):
        read_table(tmp_path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="damaged"):
        read_table(path)
    np.save(path, X.astype(object))
    with pytest.raises(InputError, match="pickled"):
        read_table(path)


@pytest.mark.parametrize("rows", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_arff(tmp_path, rows, line_end):
    path = tmp_path / "flows.arff.gz"
    path.write_bytes(gzip.compress((HEADER + rows).replace("\n", line_end).encode()))
    table = read_table(path)
    expected = {
        "src bytes": [1.5, np.nan, 0],
        "proto=tcp": [1, 0, 0],
        "proto=a, 'b'": [0, 1, 0],
        "proto=": [0, 0, 1],
        "land": [0, 1, 0],
    }
    np.testing.assert_equal(dict(zip(table.names, table.X.T.tolist(), strict=True)), expected)
    assert table.y.tolist() == Y


def test_arff_is_read_alike_with_and_without_a_line_that_needs_the_slow_parser(tmp_path):
    rng = np.random.default_rng(0)
    cells = ["tcp", "'a b'", "'a, b'", "?", "'?'", "a?", "' a'", "'%'", "it's", "a b", "'a'b", " udp", "'{'"]

    def read(rows):
        (tmp_path / "a.arff").write_text(HEADER + rows)
        try:
            table = read_table(tmp_path / "a.arff")
        except InputError as refusal:
            return str(refusal)
        return table.names, np.nan_to_num(table.X, nan=-1).tolist(), table.y.tolist()

    for _ in range(60):
        rows = "".join(
            f"{rng.choice(['1.5', '?'])},{rng.choice(cells)},'{at % 2}', {label}\n% it's a comment\n"
            for at, label in enumerate(["normal", "anomaly", "normal"])
        )
        assert read(rows) == read(rows + " % an indented comment\n"), rows


def test_a_wide_sparse_arff_file_keeps_its_cells(tmp_path):
    header = "@relation r\n" + "".join(f"@attribute w{at} numeric\n" for at in range(50))
    rows = [f"{{{at % 50} {3 if at == 70 else 1},50 {at % 2}}}\n" for at in range(80)]
    for count in (60, 80):
        (tmp_path / "a.arff").write_text(header + "@attribute label {0,1}\n@data\n" + "".join(rows[:count]))
        table = read_table(tmp_path / "a.arff")
        expected = np.eye(50)[np.arange(count) % 50] * np.where(np.arange(count) == 70, 3, 1)[:, None]
        assert (expected == table.X).all() and table.y.tolist() == [at % 2 for at in range(count)]


def test_arff_with_tabs_for_commas(tmp_path):
    (tmp_path / "a.arff").write_text(HEADER + "1\t'a\tb'\t0\tnormal\t% first\n2\t\ttcp\t1\tanomaly\n")
    table = read_table(tmp_path / "a.arff")
    assert table.names == ("src bytes", "proto=a\tb", "proto=tcp", "land")
    assert table.X.tolist() == [[1, 1, 0, 0], [2, 0, 1, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "1,tcp,0,normal\n1,tcp,normal\n", "line 10, has 3 cells"),
        (HEADER + "1,'tcp,0,normal\n", "line 9, cannot be read"),
        (HEADER + "1,tcp,0,normal,{2}\n", "line 9.*weight"),
        (HEADER + "{4 1}\n", "line 9.*below 4"),
        (HEADER.replace("real", "relational"), "line 4"),
        (HEADER.replace("@data", ""), "no @data"),
    ],
    ids=["short row", "open quote", "weight", "far column", "relational", "no data"],
)
def test_a_bad_arff_line_is_named(tmp_path, text, message):
    (tmp_path / "bad.arff").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "bad.arff")


def test_the_first_table_of_a_workbook_is_read_exactly(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "flows.xlsx") as workbook:
        workbook.add_worksheet("Cover").write(0, 0, "Synthetic")
        sheet = workbook.add_worksheet("Flows")
        sheet.write(1, 0, "A title")
        sheet.write_row(3, 0, ["a", "b", "service", "up", "label"])
        for row, service in enumerate(["007", "a; b", "a; b"]):
            cells = ["NA" if np.isnan(cell) else cell for cell in X[row]]
            sheet.write_row(4 + row, 0, [*cells, service, row == 1, Y[row]])
    table = read_table(tmp_path)
    assert table.names == ("a", "b", "service=007", "service=a; b", "up")
    np.testing.assert_array_equal(table.X, np.column_stack([X, [1, 0, 0], Y, [0, 1, 0]]))
    assert table.y.tolist() == Y
    assert any("'Flows'" in note for note in table.notes)


def test_a_far_cell_does_not_fill_the_memory(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "far.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "label")
        sheet.write("XFD1048576", 1)
    with pytest.raises(InputError, match="bytes"):
        read_table(tmp_path / "far.xlsx")
