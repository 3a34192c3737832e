import gzip
import json
import time
from datetime import UTC, datetime

import polars as pl
import pytest
from support.table_checks import assert_same, cells, read, said

from redan.core.errors import InputError
from redan.data import HOST, TIME, align, read_table, stream_table, table_from, write_table
from redan.data.flows import argus, zeek
from redan.data.flows.cicflowmeter import FEATURES, IDENTIFIERS, canonical_key

ARGUS = """\
StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,sTos,dTos,TotPkts,TotBytes,SrcBytes,Label
2011/08/16 10:01:46.972101,2.0,tcp,10.0.0.1,4921,   ->,10.0.0.9,25,S_RA,0,0,4,400,100,flow=From-Botnet-V1-SPAM
2011/08/16 10:01:47.000000,0.0,icmp,10.0.0.2,0x0103,   ->,10.0.0.9,0x00a1,URH,0,,1,70,70,flow=From-Normal-V1
2011/08/16 10:01:48.500000,1.0,arp,10.0.0.3,,  who,10.0.0.9,,CON,,,2,120,60,flow=To-Normal-V1
2011/08/16 10:01:49.000000,4.0,udp,10.0.0.4,53,  <->,10.0.0.9,53,CON,0,0,2,200,80,flow=Background-UDP
"""
FIELDS = [
    *("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "service", "duration"),
    *("orig_bytes", "resp_bytes", "conn_state", "local_orig", "missed_bytes", "history"),
    *("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"),
]
CONNECTIONS = [
    [1575413096.052279, "C1", "10.0.0.1", 4918, "10.0.0.8", 23, "tcp", None, None, None, None, "S0"],
    [1575413097.000001, "C2", "10.0.0.2", 4919, "10.0.0.8", 53, "udp", "dns", 0.25, 40, 90, "SF"],
    [1575413098.5, "C3", "10.0.0.1", 4920, "10.0.0.9", 23, "tcp", None, None, None, None, "S0"],
]
RECORDS = [dict(zip(FIELDS, [*row, True, 0, "S", 1, 60, 2, 118], strict=True)) for row in CONNECTIONS]


def zeek_tsv(last_field="", last_cells=("", "", "")):
    def text(cell):
        return "-" if cell is None else "T" if cell is True else str(cell)

    rows = [
        "\t".join(map(text, record.values())) + end for record, end in zip(RECORDS, last_cells, strict=True)
    ]
    header = [
        "#separator \\x09",
        "#unset_field\t-",
        "#path\tconn",
        "\t".join(["#fields", *FIELDS]) + last_field,
    ]
    return "\n".join([*header, *rows, "#close\t2019-12-03-23-00-00", ""])


def zeek_json(**changed):
    records = [{key: value for key, value in record.items() if value is not None} for record in RECORDS]
    records[2]["duration"] = None
    return "".join(
        json.dumps(r | {key: change(r[key]) for key, change in changed.items()}) + "\n" for r in records
    )


IOT23 = zeek_tsv(
    "\ttunnel_parents   label   detailed-label",
    ("\t-   Malicious   C&C", "\t(empty)   benign   -", "\t-   Benign   -"),
)
CIC_2017 = """\
 Source IP, Destination Port, Timestamp, Flow Duration, Total Fwd Packets, Total Backward Packets,\
Total Length of Fwd Packets, Total Length of Bwd Packets,Flow Bytes/s, Label
10.0.0.1,80,7/7/2017 3:30,0,2,0,12,0,Infinity,DDoS
10.0.0.2,443,7/7/2017 9:30,10,3,1,20,5,2500000,BENIGN
"""
NAMES_2018 = (
    "Flow Duration",
    "Tot Fwd Pkts",
    "Tot Bwd Pkts",
    "TotLen Fwd Pkts",
    "TotLen Bwd Pkts",
    "Flow Byts/s",
)


def test_argus_features(tmp_path):
    table = read(tmp_path, ARGUS)
    assert (table.layout, table.names) == ("argus", argus.FEATURES)
    assert cells(table)[:2] == [[2, 4, 100, 300, 400, 200, 2, 100], [0, 1, 70, 0, 70, None, None, 70]]
    assert (table.y.tolist(), table.skipped) == ([1, 0, 0], {"unlabelled": 1})
    assert table.side[TIME][0] == datetime(2011, 8, 16, 10, 1, 46, 972101, UTC).timestamp()
    assert table.side[HOST].to_list() == ["10.0.0.1", "10.0.0.2", "10.0.0.3"]


def test_argus_hexadecimal_and_blank_ports(tmp_path):
    table = read(tmp_path, ARGUS, need_labels=False)
    assert table.side["Sport"].to_list() == [4921, 259, None, 53]
    assert table.side["dTos"].to_list() == [0, None, None, 0]


@pytest.mark.parametrize("name", ["Background", "flow=Background-UDP"])
def test_background_is_benign_only_when_named(tmp_path, name):
    assert read(tmp_path, ARGUS, benign=(name,)).y.tolist() == [1, 0, 0, 0]


def test_recased_argus_header(tmp_path):
    header, rows = ARGUS.split("\n", 1)
    assert_same(read(tmp_path, f"{header.upper()}\n{rows}"), read(tmp_path, ARGUS))


def test_rates_that_the_input_has_are_kept():
    frame = pl.DataFrame({name: [0.0 if name == "Dur" else 5.0] for name in argus.FEATURES})
    table = table_from(frame, [1])
    assert (table.layout, cells(table)) == ("argus", [[0, 5, 5, 5, 5, 5, 5, 5]])


def test_zeek_json_equals_tsv(tmp_path):
    tsv = read(tmp_path, zeek_tsv(), "conn.log", need_labels=False)
    lines = read(tmp_path, zeek_json(), "conn.log", need_labels=False)
    assert_same(lines, tsv)
    shared = (TIME, HOST, zeek.UNSET, "id.resp_p")
    assert lines.side.select(shared).equals(tsv.side.select(shared))
    assert tsv.names == (*zeek.NUMBERS, "proto=tcp", "proto=udp", "conn_state=S0", "conn_state=SF")
    assert cells(tsv)[0] == [0, 0, 0, 1, 2, 60, 118, 0, 1, 0, 1, 0]
    assert "reads as 0: 2 rows" in said(tsv)


def test_a_zeek_file_remembers_its_unset_cells(tmp_path):
    (tmp_path / "conn.log").write_text(zeek_tsv() * 2)
    table = zeek.with_unset_as_missing(read_table(tmp_path / "conn.log", need_labels=False))
    assert [row[: len(zeek.NUMBERS)] for row in cells(table)] == [
        [record[name] for name in zeek.NUMBERS] for record in RECORDS * 2
    ]


@pytest.mark.parametrize("zone", ["UTC0", "EST5", "IST-5:30"])
def test_zeek_times_agree_in_any_zone(tmp_path, monkeypatch, zone):
    def iso(seconds):
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        written = read(tmp_path, zeek_json(ts=iso), "conn.log", need_labels=False)
        epoch = read(tmp_path, gzip.compress(zeek_json().encode()), "conn.log.gz", need_labels=False)
    time.tzset()
    assert written.side[TIME].to_list() == epoch.side[TIME].to_list() == [row[0] for row in CONNECTIONS]


def test_iot23_labels_joined_by_spaces(tmp_path):
    table = read(tmp_path, IOT23, "conn.log.labeled")
    assert table.columns[-3:] == ("tunnel_parents", "label", "detailed-label")
    assert table.y.tolist() == [1, 0, 0]
    assert table.side["detailed-label"][0] == "C&C"
    assert not any("label" in name for name in table.names)


def test_other_zeek_logs(tmp_path):
    with pytest.raises(InputError, match="'dns' log"):
        read(tmp_path, zeek_tsv().replace("#path\tconn", "#path\tdns"), "dns.log")
    (tmp_path / "conn.log").write_text(zeek_tsv())
    (tmp_path / "conn.2.log").write_text(zeek_json())
    assert len(read_table(tmp_path, need_labels=False)) == 6


@pytest.mark.parametrize("reader", [read_table, stream_table])
def test_joined_zeek_logs_are_each_read_under_their_own_header(tmp_path, reader):
    fields = [*FIELDS[::-1], "vlan"]
    rows = [["-" if record.get(name) is None else str(record[name]) for name in fields] for record in RECORDS]
    other = "".join("\t".join(cells) + "\n" for cells in [["#fields", *fields], *rows])
    (tmp_path / "joined.log").write_text(zeek_tsv() + "\n" + other)
    joined = reader(tmp_path / "joined.log", need_labels=False)
    assert cells(joined) == cells(read(tmp_path, zeek_tsv(), "conn.log", need_labels=False)) * 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\tSF\t", "\t", "line 6, has 18 cells"),
        ("\tSF\t", "\tSF\tSF\t", "line 6, has 20 cells"),
        ("\t0.25\t", "\tlong\t", "line 6"),
        ("#fields", "#yields", "no #fields"),
    ],
)
def test_a_broken_zeek_line_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, zeek_tsv().replace(old, new), "conn.log", need_labels=False)


def test_a_callers_zeek_cells_are_left_as_they_are():
    frame = pl.DataFrame(RECORDS).with_columns(service=pl.lit("-"))
    table = table_from(frame, [1, 0, 1])
    assert cells(table)[0][:3] == [None, None, None]
    assert table.side["service"].to_list() == ["-"] * 3
    assert cells(zeek.with_unset_as_zero(table))[0][:3] == [0, 0, 0]


def test_a_callers_argus_features_keep_their_order():
    frame = pl.DataFrame({name: [2.0 + at] for at, name in enumerate(argus.FEATURES[::-1])})
    table = table_from(frame, [1])
    assert table.names == tuple(frame.columns)
    assert cells(table) == frame.to_numpy().tolist()


def test_cicflowmeter(tmp_path):
    table = read(tmp_path, CIC_2017)
    assert (table.layout, table.names[1]) == ("cicflowmeter", "Total Fwd Packets")
    assert cells(table) == [[0, 2, 0, 12, 0, float("inf")], [10, 3, 1, 20, 5, 2500000]]
    assert table.side["Destination Port"].to_list() == [80, 443]
    assert table.side[TIME][0] - table.side[TIME][1] == 6 * 3600


def test_spellings_match_across_models_and_files(tmp_path):
    table, source = align(read(tmp_path, CIC_2017), (*NAMES_2018[::-1], "dst_port"), None)
    assert [table.names[at] for at in source[-3:]] == [
        "Total Fwd Packets",
        "Flow Duration",
        "Destination Port",
    ]
    (tmp_path / "later.csv").write_text(",".join([*NAMES_2018, "label"]) + "\n1,2,3,4,5,6,Bot\n")
    assert cells(read_table(tmp_path))[2] == [1, 2, 3, 4, 5, 6]


def test_canonical_keys():
    assert all(canonical_key(key) == key for key in (*FEATURES, *IDENTIFIERS))
    assert (
        canonical_key(" Init_Win_bytes_forward") == canonical_key("FWD Init Win Bytes") == "init_fwd_win_byts"
    )
    assert canonical_key("Fwd Header Length.1") == "fwd_header_len_1"
    assert canonical_key("Label") is None


@pytest.mark.parametrize("suffix", [".csv", ".tsv.gz", ".parquet", ".npz", ".jsonl"])
@pytest.mark.parametrize("content", [ARGUS, IOT23, CIC_2017], ids=["argus", "zeek", "cicflowmeter"])
def test_written_flows_keep_their_layout(tmp_path, content, suffix):
    table = read(tmp_path, content)
    write_table(table, tmp_path / f"out{suffix}")
    again = read_table(tmp_path / f"out{suffix}")
    assert_same(again, table)
    assert again.side.select(TIME, HOST, table.label).equals(table.side.select(TIME, HOST, table.label))
