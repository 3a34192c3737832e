import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest
from scipy import sparse
from support.table_checks import assert_same, cells, read, said

from redan.core.arrays import to_dense
from redan.core.errors import InputError
from redan.data import streams

CLEAN = "size,entropy,proto,label\n120,6.25,tcp,malware\n3400,-1.5,udp,benign\n7,,tcp,benign\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def zipped(*members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in members:
            archive.writestr(name, CLEAN)
    return file.getvalue()


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no last line end": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "title": "Export of 3 May, final\n\n" + CLEAN,
    "padded title": "Export,,,\n,,,\n" + CLEAN,
    "comments": "# made by hand\n" + CLEAN + "# end\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "padded numbers": CLEAN.replace(",", " , ").replace(" tcp ", "tcp").replace(" udp ", "udp"),
    "quotes": "".join(f'"{line}"\n' for line in CLEAN.replace(",", '","').splitlines()),
    "recased labels": CLEAN.replace("udp,benign", "udp, BENIGN ").replace("malware", "Malware"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "words for missing": CLEAN.replace("7,,", "7,N/A,"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped("data.csv"),
}


def test_clean_file(tmp_path):
    table = read(tmp_path, CLEAN)
    assert table.names == ("size", "entropy", "proto=tcp", "proto=udp")
    assert cells(table) == [[120, 6.25, 1, 0], [3400, -1.5, 0, 1], [7, None, 1, 0]]
    assert table.y.tolist() == [1, 0, 0]
    assert table.side["label"].to_list() == ["malware", "benign", "benign"]


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(tmp_path, form):
    table = read(tmp_path, SAVED[form])
    assert_same(table, read(tmp_path, CLEAN))
    assert table.rows.tolist() == [0, 1, 2]
    assert not table.skipped


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b,label\n", "has no rows"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.replace("\n", "\r"), "carriage return"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (gzip.compress(CLEAN.encode())[:10] + b"\xff" * 60, "damaged"),
        (zipped("a.csv", "b.csv"), "holds 2 files"),
        (zipped("[Content_Types].xml", "xl/workbook.xml"), "spreadsheet"),
        (CLEAN + "5,1.0\n", "line 5, has 2 cells"),
        (CLEAN + "5,1,0,tcp,benign\n", "line 5, has 5 cells"),
        (CLEAN.replace("3400", "#DIV/0!"), "line 3, has '#DIV/0!' in the numeric column 'size'"),
        ('a,label\n"1,200",1\n"3,400",0\n', "line 2, has '1,200'"),
        ("a\tlabel\n1,200\t1\n3,400\t0\n", "line 2, has '1,200'"),
        ("a,label\n12%,1\n15%,0\n", "'12%'"),
        (SEMICOLONS.replace("3400", "3.400"), "line 3, has '3.400'.*thousands"),
        ("id,label\n7,1\n8,0\n", "no feature columns"),
    ],
    # Archives hold the time, and every worker must collect the same ids.
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_refusals_name_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path, content)
    assert "data.csv" in str(error.value)


def test_padded_and_repeated_names(tmp_path):
    table = read(
        tmp_path, " Fwd Header Length,Flow, Fwd Header Length, Label\n20,3,21,BENIGN\n40,4,41,DDoS\n"
    )
    assert table.names == ("Fwd Header Length", "Flow", "Fwd Header Length.1")
    assert cells(table) == [[20, 3, 21], [40, 4, 41]]
    assert table.label == "Label"


def test_names_that_differ_only_in_padding_stay_apart(tmp_path):
    assert read(tmp_path, "a,a ,a.1,a,label\n0,1,0,1,1\n").names == ("a", "a ", "a.1", "a.2")


def test_names_that_polars_would_take_for_patterns(tmp_path):
    table = read(tmp_path, "*,^b$,label\nx,?,1\ny,4,0\n")
    assert table.names == ("*=x", "*=y", "^b$")
    assert cells(table) == [[1, 0, None], [0, 1, 4]]
    with pytest.raises(InputError, match="Rename it"):
        read(tmp_path, "^a$,label\nx,1\n")


def test_infinite_and_blank_cells_are_kept_and_counted(tmp_path):
    table = read(tmp_path, "rate,n,label\nInfinity,1,1\nNaN,2,0\n,3,0\n-inf,1e999,1\n2.5,5,0\n")
    assert cells(table) == [[np.inf, 1], [None, 2], [None, 3], [-np.inf, np.inf], [2.5, 5]]
    assert "missing values: 2 cells of 2 rows" in said(table)
    assert "infinities: 3 cells of 2 rows" in said(table)


def test_repeated_headers_are_dropped_and_counted(tmp_path):
    header = "Dst Port,n,Label\n"
    table = read(tmp_path, f"{header}80,2,Benign\n{header}22,3,Bot\n\ufeff{header}80,4,Benign\n")
    assert (table.rows.tolist(), table.y.tolist()) == ([0, 2, 4], [0, 1, 0])
    assert table.skipped == {"repeated header": 2}


@pytest.mark.parametrize("dash", [b"\x96", "\ufffd".encode()])
def test_labels_with_a_stray_byte(tmp_path, dash):
    table = read(tmp_path, b"n,Label\n2,BENIGN\n3,Web Attack " + dash + b" Brute Force\n")
    assert table.y.tolist() == [0, 1]


def test_question_marks_leave_a_column_binary(tmp_path):
    table = read(tmp_path, "a,b,class\n0,?,S\n1,1,B\n1,0,B\n")
    assert cells(table) == [[0, None], [1, 1], [1, 0]]
    assert table.zero_one.all()
    assert table.y.tolist() == [1, 0, 0]
    assert "1 cell of 1 row, in 'b'" in said(table)


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("5,2.5,normal.\n6,3.5,attack\n", None),
        ("normal,5,2.5\nattack,6,3.5\n", None),
        ("0,5,2.5\n1,6,3.5\n", "f0"),
    ],
)
def test_no_header(tmp_path, content, column):
    table = read(tmp_path, content, column=column)
    assert (table.names, table.named) == (("f0", "f1"), False)
    assert cells(table) == [[5, 2.5], [6, 3.5]]
    assert table.y.tolist() == [0, 1]
    assert table.label in table.side


def test_identifiers_are_set_aside_with_a_note(tmp_path):
    lines = [
        f"{at},{at:064x},10.0.0.{at},2024-01-{at + 1:02},com.app{at},{at % 2},{at % 3},1" for at in range(30)
    ]
    table = read(tmp_path, "n,digest,peer,seen,title,time,calls,label\n" + "\n".join(lines))
    assert table.names == ("time", "calls")
    for name in ("n", "digest", "peer", "seen", "title"):
        assert name in table.side
        assert repr(name) in said(table)
    assert table.side["digest"][1] == f"{1:064x}"


@pytest.mark.parametrize("chunk_bytes", [700, 5000, 2**22])
@pytest.mark.parametrize("seed", range(6))
def test_every_route_gives_the_cells_that_were_written(tmp_path, monkeypatch, chunk_bytes, seed):
    """0/1 runs, typed chunks and careful chunks, in any mixture."""
    monkeypatch.setattr(streams, "CHUNK_BYTES", chunk_bytes)
    rng = np.random.default_rng(seed)
    X = (rng.random((90, 40)) < 0.3).astype(float)
    X[:, 0] = rng.normal(size=90)
    if seed % 2:
        X[:, 1:12] = rng.normal(size=(90, 11))
    X[rng.integers(90, size=3), rng.integers(40, size=3)] = np.nan
    X[80, 20] = 7
    y = rng.integers(2, size=90)
    header = ",".join(["name", *(f"x{at}" for at in range(40)), "label"])
    lines, positions, position = [header], [], 0
    for at, row in enumerate(X.tolist()):
        name = {70: '"a, ""b""\nc"', 75: '5" disk'}.get(at, f"app{at}") if seed > 1 else "app"
        lines.append(
            ",".join([name, *("?" if x != x else str(x).removesuffix(".0") for x in row), str(y[at])])
        )
        positions.append(position)
        extra = rng.choice(["", header, "none"], p=[0.02, 0.02, 0.96])
        lines += [] if extra == "none" else [extra]
        position += 1 + (extra == header)
    table = read(tmp_path, ("\r\n" if seed % 3 else "\n").join(lines))
    np.testing.assert_array_equal(to_dense(table.X), X)
    assert (table.y.tolist(), table.rows.tolist()) == (y.tolist(), positions)


def test_a_late_stray_cell_is_named_by_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 200)
    with pytest.raises(InputError, match="line 303, has 'oops' in the numeric column 'a'"):
        read(tmp_path, "a,label\n\n" + "2.5,1\n" * 300 + "oops,0\n" + "2.5,1\n" * 300)


def test_a_column_that_starts_empty_may_turn_out_to_be_text(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 200)
    table = read(tmp_path, "a,service,label\n" + "2,,1\n" * 200 + "3,http,0\n")
    assert table.categories == {"service": ("", "http")}
    assert to_dense(table.X).sum(axis=0).tolist() == [403, 200, 1]


@pytest.mark.parametrize("one", ["1", "1.0"])
def test_wide_zero_one_data_is_sparse(tmp_path, one):
    X = np.random.default_rng(0).random((20, 1200)) < 0.01
    lines = [",".join([*np.where(row, one, "0"), "1"]) for row in X]
    table = read(tmp_path, "\n".join([",".join([*(f"x{at}" for at in range(1200)), "class"]), *lines]))
    assert sparse.issparse(table.X)
    assert table.X.dtype == np.uint8
    assert table.X.has_canonical_format
    np.testing.assert_array_equal(table.X.toarray(), X)


@pytest.mark.parametrize("chunk_bytes", [100, 2**22])
def test_a_point_between_semicolons_needs_another_number_to_settle_it(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(streams, "CHUNK_BYTES", chunk_bytes)
    content = "peer;bytes;label\n10.0.0.1;900;0\n10.0.0.2;78.397;1\n" + "10.0.0.1;5;0\n" * 30
    with pytest.raises(InputError, match=r"line 3, has '78\.397'.*thousands or decimals"):
        read(tmp_path, content)
    with pytest.raises(InputError, match=r"line 3, has '78\.397' among numbers with decimal commas"):
        read(tmp_path, content + "10.0.0.1;0,5;0\n")
    assert cells(read(tmp_path, content + "10.0.0.1;0.125;0\n"))[1] == [78.397]
    assert cells(read(tmp_path, content.replace(";", ",")))[1] == [78.397]
