"""A table read in chunks is the table read whole. In each file, what decides comes only near the end."""

import gzip
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from support.small_chunks import small_chunks

from redan.core import spool
from redan.core.arrays import to_dense
from redan.core.errors import InputError
from redan.data import ChunkedTable, Labels, align, digest, label_column, read_table, stream_table, to_frame
from redan.data.formats import svmlight
from redan.rules.presets import PRESETS

ROWS = 1200


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    small_chunks(monkeypatch, 4096)


def late(early, last):
    return [early[at % len(early)] for at in range(ROWS - 1)] + [last]


def frame(**columns):
    plain = {"a": late([0, 1, 1], 0), "b": late([1, 0], 1), "label": late(["benign", "malware"], "benign")}
    return pl.DataFrame(plain | columns, strict=False)


def assert_same(chunked, whole):
    assert isinstance(chunked, ChunkedTable)
    described = (
        "names categories notes skipped label family layout named implicit_zeros dtype gaps counts length"
    )
    for name in described.split():
        assert getattr(chunked, name) == getattr(whole, name), name
    assert np.array_equal(chunked.zero_one, whole.zero_one) and digest(chunked) == digest(whole)
    joined = chunked.gather()
    assert {(c.X.dtype, sparse.issparse(c.X)) for c in chunked.chunks()} == {
        (whole.X.dtype, sparse.issparse(whole.X))
    }
    np.testing.assert_array_equal(to_dense(joined.X), to_dense(whole.X))
    assert np.array_equal(joined.rows, whole.rows) and np.array_equal(joined.y, whole.y)


def both(path, *labels, **options):
    tables = stream_table(path, *labels, **options), read_table(path, *labels, **options)
    assert_same(*tables)
    return tables


LATE = {
    "a count": frame(a=late([0, 1], 7)),
    "a gap": frame(a=late([0, 1], None)),
    "an infinity": frame(a=late([0.5, 1.0], np.inf)),
    "a category": frame(c=late(["tcp", "udp"], "icmp")),
    "text after blanks": frame(c=late([None], "icmp")),
    "too many categories": frame(c=["x"] * (ROWS - 300) + [f"x{at}" for at in range(300)]),
    "many categories, each rare in its chunk": frame(c=late([f"x{at}" for at in range(250)], "y")),
    "text after a few numbers": frame(c=["1", "2"] * 250 + ["low"] * 700),
    "an address after blanks": frame(c=late([None], "10.0.0.1")),
    "a third label": frame(label=late([-1, 1], 0)),
    "the benign label": frame(label=late(["Okiru", "Mirai"], "benign")),
    "the first label": frame(label=[None] * 700 + ["benign", "malware"] * 250),
    "a target that is a mere flag": frame(target=late([0, 1], 1)),
    "row numbers": frame().with_row_index("n"),
    "row numbers that stop": frame().select(pl.Series("n", [*range(ROWS - 1), 3]), pl.all()),
}


@pytest.mark.parametrize("case", LATE)
def test_what_the_last_rows_show_holds_for_the_first(case, tmp_path):
    LATE[case].write_csv(tmp_path / "t.csv")
    both(tmp_path / "t.csv")


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.jsonl", "headless.csv"])
def test_each_format(name, tmp_path):
    rows, path = frame(a=late([0, 1], 7), b=late([0, 1], None), c=late(["u", "v"], "w")), tmp_path / name
    if name == "t.parquet":
        rows.cast({"a": pl.Float32, "c": pl.Categorical}).write_parquet(path)
    elif name == "t.jsonl":
        lines = ({key: value for key, value in row.items() if value is not None} for row in rows.to_dicts())
        path.write_text("\n".join(map(json.dumps, [*lines, {"d": 2, "label": "benign"}])))
    elif name == "t.csv.gz":
        path.write_bytes(gzip.compress(rows.write_csv().encode()))
    else:
        rows.select("label", "a", "b").write_csv(path, include_header=False)
    both(path)


def test_several_files_with_other_spellings_and_repeated_headers(tmp_path):
    (tmp_path / "1.csv").write_text(frame().write_csv() * 2)
    (tmp_path / "2.csv").write_text("a,b,label\n")
    frame(b=late([0], 2.5)).rename({"a": "A"}).select("label", "b", "A").write_parquet(tmp_path / "3.parquet")
    assert both(tmp_path)[0].skipped == {"repeated header": 1}


@pytest.mark.parametrize("word", ["-", "none"])
def test_a_text_value_that_reads_as_missing_is_kept_until_other_text_comes(word, tmp_path):
    frame(c=late([word], "http"), d=late([word], "2.5")).write_csv(tmp_path / "1.csv")
    frame(c=late([word], word), d=late(["1", word], "3")).write_csv(tmp_path / "2.csv")
    table = both(tmp_path)[1]
    assert set(table.categories["c"]) == {word, "http"} and table.gaps == {"d"}
    assert np.nansum(table.X[:, table.position["d"]]) == 2.5 + ROWS / 2 + 3


@pytest.mark.parametrize("last", ["0:1", "9:2"])
def test_svmlight_has_one_base_and_width(last, tmp_path):
    (tmp_path / "t.svm").write_text("1 1:1 3:1\n0 1:1\n" * 600 + f"1 {last}\n")
    tables = both(tmp_path / "t.svm")
    if last == "9:2":
        based = [svmlight.based_for(table, 10, lambda X: to_dense(X)[:, 3]) for table in tables]
        assert_same(*based)
        assert len(based[0].names) == 10


def test_columns_that_only_the_model_makes_features_of(tmp_path):
    frame(a=late([6, 17], 1), dst_port=late([80], None), host=late(["x"], "y")).write_csv(tmp_path / "t.csv")
    names = ("dst_port", "a=6", "host=x", "b")
    (chunked, source), (whole, same) = (align(table, names, None) for table in both(tmp_path / "t.csv"))
    assert_same(chunked, whole)
    assert list(source) == list(same) and chunked.categories == {"a": ("1", "17", "6"), "host": ("x", "y")}


def test_one_row_without_a_label_leaves_all_unlabelled_where_none_is_needed(tmp_path):
    frame(label=late([0, 1], None)).write_csv(tmp_path / "t.csv")
    assert stream_table(tmp_path / "t.csv", need_labels=False).gather().y is None


@pytest.mark.parametrize(
    "rows",
    [
        frame(a=late(["1"], "1 kB")),
        frame(label=late(["benign", "malware"], "odd")),
        frame(**{"class": late([0, 1], 1)}),
    ],
)
def test_a_late_fault_gets_the_same_message(rows, tmp_path):
    rows.write_csv(tmp_path / "t.csv")
    messages = set()
    for read in (stream_table, read_table):
        with pytest.raises(InputError) as error:
            read(tmp_path / "t.csv")
        messages.add(str(error.value))
    assert len(messages) == 1


def test_labels_without_end_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(label_column, "MAX_LABELS", 1100)
    frame(label=["benign"] + [f"x{at}" for at in range(1, ROWS)]).write_csv(tmp_path / "t.csv")
    with pytest.raises(InputError, match="different labels"):
        stream_table(tmp_path / "t.csv")


def test_the_flow_meters_edition_is_judged_by_every_row(tmp_path):
    counts = ("flow_duration", "tot_fwd_pkts", "tot_bwd_pkts", "totlen_fwd_pkts", "totlen_bwd_pkts")
    rules = []
    for last in (3, 2):
        frame(**{name: [3] * ROWS for name in counts}, subflow_fwd_pkts=late([3], last)).write_csv(
            tmp_path / "t.csv"
        )
        chunked, whole = map(PRESETS["cicflowmeter"], both(tmp_path / "t.csv"))
        assert chunked == whole
        rules.append(chunked)
    assert rules[0] != rules[1]


def test_a_family_column_is_no_feature(tmp_path):
    frame(group=late([3, 4], 5)).write_csv(tmp_path / "t.csv")
    table = both(tmp_path / "t.csv", Labels(family="Group"))[0]
    assert (table.names, table.family) == (("a", "b"), "group")
    with pytest.raises(InputError, match="Did you mean 'group'"):
        stream_table(tmp_path / "t.csv", Labels(family="grup"))


@pytest.mark.parametrize(
    "name", ["iot23/34-1.conn.log.labeled.gz", "cicids2017/cicids2017_sample.first2800.csv.gz"]
)
def test_published_flows(name, real_data, monkeypatch):
    small_chunks(monkeypatch, 2**17)
    both(real_data / name)


def test_order_statistics_on_disk_are_exact():
    rng, values = np.random.default_rng(0), spool.Values()
    every = np.r_[rng.normal(size=999), rng.integers(-2, 3, 500), np.inf, -np.inf, 5e-324, np.nan]
    for piece in np.array_split(rng.permutation(every), 7):
        values.add(piece)
    ranks = [0, 1, 500, 751, 1000, 1500, 1501]
    assert values.ranked(ranks) == np.sort(every)[ranks].tolist() and values.median() == np.nanmedian(every)


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    small_chunks(monkeypatch, 2**18)
    monkeypatch.setattr(spool, "HELD_BYTES", 2**18)
    rows = frame(**{f"c{at}": late([2, 3], 4) for at in range(30)})
    peaks = []
    for copies in (20, 100):
        pl.concat([rows] * copies).write_csv(tmp_path / "t.csv")
        tracemalloc.start()
        assert stream_table(tmp_path / "t.csv").length == copies * ROWS
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_no_room_for_working_files_is_one_message(tmp_path, monkeypatch):
    frame().write_csv(tmp_path / "t.csv")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(InputError, match="Set TMPDIR"):
        stream_table(tmp_path / "t.csv")


@pytest.mark.parametrize("read", [read_table, stream_table])
def test_a_text_column_that_starts_with_numbers_keeps_their_spelling(tmp_path, read):
    codes = ["01", "1.0", "True", "1"] * (ROWS // 12) + ["01", *["red"] * 7] * (ROWS // 12)
    rows = frame(code=codes)
    rows.write_csv(tmp_path / "t.csv")
    rows[: ROWS // 3].write_csv(tmp_path / "first.csv")
    rows[ROWS // 3 :].rename({"code": "Code"}).write_csv(tmp_path / "second.csv")
    for names in (["t.csv"], ["first.csv", "second.csv"]):
        table = read([tmp_path / name for name in names]).gather()
        assert table.categories == {"code": tuple(sorted(set(codes)))}
        assert to_frame(table.X, table.names, table.categories)["code"].to_list() == codes


def test_a_layouts_flags_are_read_without_parsing_the_records_again(tmp_path):
    counts = dict.fromkeys(("Dur", "TotPkts", "TotBytes", "SrcBytes"), late([2, 3], 4))
    frame(**counts, Proto=late(["udp", "tcp"], None), State="CON").write_csv(tmp_path / "t.csv")
    chunked, whole = both(tmp_path / "t.csv")
    renamed = chunked.renamed({"IsTcp": "tcp"})
    # The first chunk gives the names of the side columns.
    chunked = replace(chunked, side_of=[chunked.side_of(0)].__getitem__)
    for table, flag in ((chunked, "IsTcp"), (chunked.keep(("Dur",)), "IsTcp"), (renamed, "tcp")):
        expected = align(whole, ("Dur",), None, ["IsTcp"])[0].X
        np.testing.assert_array_equal(align(table, ("Dur",), None, [flag])[0].gather().X, expected)
