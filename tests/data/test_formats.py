import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from support.table_checks import assert_same, cells, read, said

from redan.core.errors import InputError
from redan.data import align, digest, read_table, streams, table_from, write_table

X = np.array([[0, 2.5, 0], [1, 0, 0]])
APPS = {
    "aa": "permission::SEND_SMS\nurl::http://x.example/?a=1,2\n",
    "bb": "",
    "cc": "call::getDeviceId\r\n" * 2,
}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_svmlight(tmp_path):
    table = read(tmp_path, "# made by hand\n-1\n+1 qid:3 3:0.5 1:2 # note\n\n-1 2:1\t3:0\n", "data.svm")
    assert cells(table) == [[0, 0, 0], [2, 0, 0.5], [0, 1, 0]]
    assert (table.y.tolist(), table.named, table.X.nnz) == ([0, 1, 0], False, 3)


def test_svmlight_that_never_uses_its_first_or_last_feature(tmp_path):
    content = "1 1:5 2:6\n0 2:7\n"
    open_base = read(tmp_path, content, "data.svm")
    assert cells(align(open_base, None, 2)[0]) == [[5, 6], [0, 7]]
    for width in (3, None):
        with pytest.raises(InputError, match="Give --index-base 0 or --index-base 1"):
            align(open_base, None, width)
    for table in (
        read(tmp_path, content, "data.svm", index_base=0),
        read(tmp_path, "# Column indices are zero-based\n" + content, "data.svm"),
    ):
        assert cells(align(table, None, 4)[0]) == [[0, 5, 6, 0], [0, 0, 7, 0]]
        with pytest.raises(InputError, match="--index-base"):
            align(table, None, 2)


def test_svmlight_files_share_one_base(tmp_path):
    (tmp_path / "a.svm").write_text("1 1:5\n")
    (tmp_path / "b.svm").write_text("0 0:3 2:4\n")
    assert cells(read_table(tmp_path)) == [[0, 5, 0], [3, 0, 4]]
    with pytest.raises(InputError, match="0 occurs"):
        read_table(tmp_path, index_base=1)


@pytest.mark.parametrize("pair", ["3:x", "-3:1", "1.5:1", "7", "1:2"])
def test_svmlight_faults_are_named_by_line(tmp_path, pair):
    with pytest.raises(InputError, match=f"line 3, has '{pair}'"):
        read(tmp_path, f"1 1:1\n0\n0 1:1 {pair}\n", "data.svm")


@pytest.mark.parametrize("form", ["dense", "csr", "csc", "coo"])
def test_npz(tmp_path, form):
    path = tmp_path / "data.npz"
    if form == "dense":
        np.savez(path, X=X)
    else:
        sparse.save_npz(path, sparse.coo_matrix(X).asformat(form))
    assert cells(read_table(path, need_labels=False)) == X.tolist()
    np.savez(path, **dict(np.load(path)), y=["S", "B"], feature_names=["a", "b", "c"])
    table = read_table(path)
    assert (table.names, table.y.tolist()) == (("a", "b", "c"), [1, 0])
    assert sparse.issparse(table.X) == (form != "dense")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X.astype(object), "y": [0, 1]}, "pickled"),
        ({"X": X, "y": [0, 1, 1]}, "2 rows but y has 3"),
        ({"X": X, "names": ["a"]}, "3 columns but 1 names"),
        ({"other": X}, "no 'X'"),
        ({"data": [1], "indices": [9], "indptr": [0, 1], "shape": [1, 3]}, "damaged"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "data.npz")


@pytest.mark.parametrize("suffix", [".parquet", ".npz"])
def test_files_cut_short(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    write_table(table_from(X, [0, 1]), path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cut short"):
        read_table(path)


def test_parquet_with_nested_columns(tmp_path):
    frame = pl.DataFrame(
        {"pe": [{"size": 5}, {"size": 6}], "h": [[1.5, 2], [3, 4]], "label": [True, False]}, strict=False
    )
    frame.write_parquet(tmp_path / "[a].parquet")
    table = read_table(tmp_path / "[a].parquet")
    assert (table.names, cells(table)) == (("pe.size", "h.0", "h.1"), [[5, 1.5, 2], [6, 3, 4]])


@pytest.mark.parametrize("chunk_bytes", [30, 2**22])
def test_json_lines(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(streams, "CHUNK_BYTES", chunk_bytes)
    records = [
        {"a": 2, "label": 1},
        {"a": "3", "b": True, "label": 0},
        {"a": float("nan"), "b": 0, "label": 0},
    ]
    for content in (lines(*records), json.dumps(records, indent=1)):
        table = read(tmp_path, content, "data.json")
        assert (table.names, cells(table)) == (("a", "b"), [[2, None], [3, 1], [None, 0]])
    with pytest.raises(InputError, match="line 5, is not valid JSON"):
        read(tmp_path, lines(*records) + '\n{"a": 1, "la', "data.jsonl")


@pytest.mark.parametrize("chunk_bytes", [30, 2**22])
@pytest.mark.parametrize(
    "shape", [lambda names: {"features": names}, lambda names: dict.fromkeys(names, 1)], ids=["lists", "ones"]
)
def test_json_that_lists_features(tmp_path, monkeypatch, chunk_bytes, shape):
    monkeypatch.setattr(streams, "CHUNK_BYTES", chunk_bytes)
    apps = [["p::a", "p::b"], [], ["p::c", "p::b"]]
    content = lines(*({"sha256": f"{at}x", **shape(app), "label": at % 2} for at, app in enumerate(apps)))
    table = read(tmp_path, content, "data.jsonl")
    assert sparse.issparse(table.X)
    assert table.y.tolist() == [0, 1, 0]
    assert cells(align(table, ("p::c", "p::z", "p::a"), None)[0]) == [[0, 0, 1], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    "listed",
    ["sha256,family\naa,Plankton\n", "aa;bb\r\n", 'Family\tSHA256\nbb\t"AA"\n'],
    ids=["csv", "bare", "tsv"],
)
def test_drebin_folder_with_its_list_of_malware(tmp_path, listed):
    (tmp_path / "feature_vectors").mkdir()
    for name, content in APPS.items():
        (tmp_path / "feature_vectors" / name).write_text(content)
    (tmp_path / "sha256_family.csv").write_text(listed)
    for path in (tmp_path, tmp_path / "feature_vectors"):
        table = read_table(path)
        assert table.names == ("call::getDeviceId", "permission::SEND_SMS", "url::http://x.example/?a=1,2")
        assert (cells(table), table.y.tolist()) == ([[0, 1, 1], [0, 0, 0], [1, 0, 0]], [1, 0, 0])
        assert table.side["file"].to_list() == list(APPS)


def test_feature_lists_labelled_by_folder(tmp_path):
    for folder, name in [("malware", "aa"), ("benign", "bb"), ("benign", "cc")]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.txt").write_text(APPS[name])
    assert read_table(tmp_path).y.tolist() == [0, 0, 1]
    assert read_table(tmp_path / "malware").y.tolist() == [1]


def test_several_files_are_one_table(tmp_path):
    (tmp_path / "1.csv").write_text("a,b,label\n1,2,1\n9,9,\n")
    (tmp_path / "2.tsv").write_text("Label\tB\ta\n0\t4\t3\n")
    pl.DataFrame({"a": [5], "b": [6], "label": [1]}).write_parquet(tmp_path / "3.parquet")
    (tmp_path / "README.txt").write_text("Three files.")
    table = read_table(tmp_path)
    assert (cells(table), table.rows.tolist()) == ([[1, 2], [3, 4], [5, 6]], [0, 2, 3])
    assert "README.txt" in said(table)
    (tmp_path / "4.csv").write_text("a,b,label\n1,2,1\n1,oops,1\n")
    with pytest.raises(InputError, match=r"4\.csv, line 3, has 'oops'"):
        read_table(tmp_path)
    (tmp_path / "4.csv").write_text("a,c,label\n1,2,1\n")
    with pytest.raises(InputError, match=r"4\.csv do not have the same columns: only one has 'b', 'c'"):
        read_table(tmp_path)


def test_nothing_to_read(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.csv"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="no data files"):
        read_table(tmp_path)


TABLES = {
    "mixed": lambda: table_from(
        pl.DataFrame({"id": ['a,"1"', "b"], "x": [0.1, None], "proto": ["tcp", None], "class": ["S", "B"]})
    ),
    "bits": lambda: table_from(
        pl.DataFrame({"id": ["a,\n1", None], "a": [0, 1], "b": [1, 1], "class": ["S", "B"]})
    ),
    "float32": lambda: table_from(np.float32([[0.1, 1e-9], [3, 4]]), [0, 1]),
    "sparse": lambda: table_from(sparse.csr_array(X), [0, 1]),
}


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".tsv.xz", ".parquet", ".npz", ".jsonl", ".svm"])
@pytest.mark.parametrize("kind", TABLES)
def test_what_is_written_reads_back(tmp_path, kind, suffix):
    table, path = TABLES[kind](), tmp_path / f"out{suffix}"
    if (kind, suffix) == ("mixed", ".svm"):
        with pytest.raises(InputError, match="svmlight cannot hold"):
            write_table(table, path)
        return
    write_table(table, path)
    again = read_table(path)
    assert_same(again, table)
    assert (digest(again), again.named) == (digest(table), table.named)
    if table.side is not None and suffix != ".svm":
        assert again.side.equals(table.side)
    if kind == "sparse" and suffix in (".npz", ".svm"):
        assert sparse.issparse(again.X)


def test_unknown_suffix(tmp_path):
    with pytest.raises(InputError, match=r"'\.xlsx'"):
        write_table(table_from(X), tmp_path / "out.xlsx")


def test_digest_follows_content_and_not_storage():
    cells = np.array([[0, 2.5, np.nan], [1, 0, -0.0]])
    table = table_from(cells, [0, 1])
    same = [
        table_from(sparse.coo_array(cells), [0, 1]),
        table_from(np.asfortranarray(cells, np.float32), [0, 1]),
    ]
    assert {digest(other) for other in same} == {digest(table)}
    changed = [
        table_from(cells, [1, 0]),
        table_from(cells),
        table_from(cells[::-1], [0, 1]),
        table_from(np.nan_to_num(cells, nan=1), [0, 1]),
        replace(table, names=("a", "b", "c")),
    ]
    assert len({digest(other) for other in [table, *changed]}) == 6


def test_half_a_surrogate_pair_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1, is not valid JSON"):
        read(tmp_path, '{"\\ud800": 1, "label": 1}\n', "data.jsonl")


def test_a_result_saved_among_the_data_is_passed_over(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/result.json").write_text('{\n"format": 1}')
    (tmp_path / "run/rows.jsonl").write_text(lines({"row": 0}))
    (tmp_path / "rows.jsonl").write_text(lines({"a": 2, "label": 1}))
    table = read_table(tmp_path)
    assert cells(table) == [[2]] and "Passed over, as not data: 'result.json'" in said(table)
