import gzip
import io
import subprocess

import numpy as np
import polars as pl
import pytest
from support.connection_logs import is_unsolicited, zeek_frame, zeek_json, zeek_tsv
from support.flow_meter import argus_file

from redan import InputError
from redan.data import Labels
from redan.data.flows.argus import EXPORT_COMMAND
from redan.data.flows.times import TimeReader
from redan.scan import logs, traffic
from redan.scan.logs import ReadCounts, read_log
from redan.scan.logs.conversion import FIELDS, columns_by_field, to_records
from redan.scan.logs.states import history_of, tcp_state
from redan.scan.probes import OUTCOMES
from redan.scan.records import ConnState, Proto, address_text, history_text, in_order

RECORDS = in_order(
    traffic.benign_records(0.3, 4), *(traffic.scan(style, 8, seed=3) for style in ("null", "udp"))
)
RECORDS["label"] = 0
FRAME = zeek_frame(RECORDS)
RECORDS["uid"] = FRAME["uid"].to_list()
PARQUET = io.BytesIO()
FRAME.with_columns(
    pl.duration(microseconds=(pl.col("duration") * 1e6).round()).alias("duration")
).write_parquet(PARQUET)
ISO = pl.from_epoch((pl.col("ts") * 1e6).round().cast(pl.Int64), "us").dt.strftime("%FT%T%.6fZ")
TON = FRAME.rename({names[0]: names[1] for names in FIELDS.values() if names[1:]} | {"ts": "ts"}).rename(
    {"Dur": "duration"}
)
FORMS = {
    "tsv": zeek_tsv(RECORDS) + b"#close\t2026-01-01-01-00-00\n",
    "gzip": gzip.compress(zeek_tsv(RECORDS), mtime=0),
    "windows": b"\xef\xbb\xbf" + zeek_tsv(RECORDS).replace(b"\n", b"\r\n"),
    "joined": zeek_tsv(RECORDS[:50]) + zeek_tsv(None, frame=FRAME[50:].select(FRAME.columns[::-1])),
    "reversed": zeek_tsv(RECORDS[::-1]),
    "json": zeek_json(RECORDS),
    "json-iso": zeek_json(None, FRAME.with_columns(ISO)),
    "json-blank-lines": zeek_json(RECORDS).replace(b"\n", b"\n\n"),
    "json-underscores": zeek_json(RECORDS).replace(b'"id.', b'"id_'),
    "parquet": PARQUET.getvalue(),
    "ton-iot": TON.write_csv(null_value="-").encode(),
    "spreadsheet": b"Export\n\n" + FRAME.write_csv(separator=";", decimal_comma=True).upper().encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(text, *options):
        (tmp_path / "conn.log").write_bytes(text)
        counts = ReadCounts()
        return read_log(tmp_path / "conn.log", *options, counts=counts), counts

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records(read, monkeypatch, form):
    monkeypatch.setattr(logs.reading, "PIECE_BYTES", 9000)
    records, counts = read(FORMS[form])
    names = [name for name in RECORDS.dtype.names if form != "spreadsheet" or name not in ("history", "uid")]
    assert records[names].tolist() == RECORDS[names].tolist()
    assert not counts.unreadable


@pytest.mark.parametrize("write", [zeek_tsv, zeek_json])
@pytest.mark.parametrize("place", [4, 30])
def test_broken_lines_are_counted_and_passed_over(read, write, place):
    lines = write(RECORDS).splitlines(keepends=True)
    broken = [lines[9][:40] + b"\n", b'\xff"junk\n', b'{"ts":' + b"[" * 4000 + b"]" * 4000 + b"}\n", b"7\n"]
    broken.append(lines[9].replace(b"10.0.0.", b"10.0.256."))
    broken.append(write(None, frame=FRAME[:1].with_columns(orig_pkts=pl.lit("1,000"))).splitlines(True)[-1])
    records, counts = read(b"".join([*lines[:place], *broken, *lines[place:], lines[9][:25]]))
    assert records.tolist() == RECORDS.tolist()
    assert counts.unreadable == 7
    assert counts.first_unreadable.endswith(f"line {place + 1}")


def test_addresses_of_both_families_come_back_as_written(read):
    texts = ["2001:db8::1", "2001:db9::1", "fe80::ffff:ffff:ffff:ffff", "::1", "0.0.0.1", "255.255.255.255"]
    records, _ = read(zeek_tsv(None, frame=FRAME[:6].with_columns(pl.Series("id.orig_h", texts))))
    assert {address_text(each["source"], each["source_high"]) for each in records} == set(texts)


def test_only_scans_and_benign_records_are_labelled(read):
    frame = TON[:3].with_columns(label=pl.Series([0, 1, 1]), type=pl.Series(["normal", "scanning", "ddos"]))
    text = frame.write_csv().encode()
    assert read(text)[0]["label"].tolist() == [0, 1, -1]
    assert read(text, Labels("type", ("DDoS",)))[0]["label"].tolist() == [0, -1, 1]
    assert read(frame.drop("type").write_csv().encode())[0]["label"].tolist() == [0, 1, 1]


ARGUS = (
    "StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes\n"
    "2011/08/16 10:01:46.5,0.1,tcp,10.0.0.1,4000,10.0.0.2,22,SR_SA,3,166,108\n"
    "2011/08/16 10:01:47.5,0.0,udp,10.0.0.1,4000,10.0.0.2,53,INT,1,80,80\n"
    "2011/08/16 10:01:48.5,0.0,icmp,10.0.0.1,0x0008,10.0.0.2,,ECO,1,74,74\n"
    "2011/08/16 10:01:49.5,0.0,man,0,0,0,0,STP,0,0,0\n"
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"a,b\n1,2\n", "not a connection log"),
        (b"#path\tdns\n", "'dns' log"),
        (ARGUS.replace("SR_SA", "RST").encode(), "-Z b"),
        (ARGUS.replace("2011/08/16 ", "").encode(), "a time with its date"),
        (ARGUS.replace(",SrcBytes", ",Other").encode(), "lacks 'SrcBytes'. Export Argus's flows with: ra"),
        (zeek_tsv(None, frame=FRAME[:3].with_columns(proto=pl.lit("stream"))), "has a protocol that Redan"),
    ],
)
def test_other_files_are_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_argus_frames_become_packets_and_ip_bytes():
    frame = pl.read_csv(ARGUS.encode(), infer_schema=False)
    columns = {field: frame[name] for field, name in columns_by_field(frame.columns, "flows").items()}
    records, readable = to_records(columns, "flows", TimeReader(), None)
    records = records[readable]
    names = ["proto", "state", "orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes"]
    expected = [
        (0, ConnState.RSTO, 2, 1, 80, 44),
        (1, ConnState.S0, 1, 0, 66, 0),
        (2, ConnState.OTH, 1, 0, 60, 0),
    ]
    assert records[names].tolist() == expected


def test_the_recommended_ra_command_gives_a_readable_log(read, tmp_path):
    flows = argus_file(tmp_path, [[(0.0, True, 10), (0.5, False, 100), (1.0, True, 0)]])
    exported = subprocess.run([*EXPORT_COMMAND.split(), "-r", flows], check=True, capture_output=True).stdout
    records, counts = read(exported)
    assert records[["duration", "orig_pkts", "resp_pkts", "port"]].tolist() == [(1.0, 2, 1, 9999)]
    assert not counts.unreadable


def test_argus_flags_give_zeeks_states():
    states = (
        "S_ S0,S_RA REJ,SR_SA RSTO,SA_R REJ,SA_ OTH,F_ SH,FPU_RA RSTR,_RA RSTRH,_ OTH,FSPA_FSPA SF,"
        "SPA_SPA S1,FSPA_SPA S2,SPA_FSPA S3,SPA_SRPA RSTR,SR_ RSTOS0,_FSPA SHR,PA_PA OTH,A_R RSTRH,R_ OTH"
    )
    for flags, state in map(str.split, states.split(",")):
        assert tcp_state(history_of(flags)) == ConnState[state], flags
    for state, history, *_ in (outcome for outcomes in OUTCOMES.values() for outcome in outcomes):
        assert tcp_state(history) == ConnState[state]


def test_the_state_rule_agrees_with_real_zeek_logs(real_data):
    records = read_log([real_data / "iot23", real_data / "zeek-conn"])
    tcp = records[records["proto"] == Proto.TCP]
    agreed = np.array([tcp_state(history_text(bits)) for bits in tcp["history"].tolist()]) == tcp["state"]
    # Bro 2 called a lone reset RSTOS0, which Zeek no longer does.
    assert (len(records), len(tcp), (~agreed).sum()) == (34_666, 30_014, 2)
    assert not is_unsolicited(tcp[tcp["state"] == ConnState.SF]).any()


def test_cells_stand_beside_their_records(tmp_path):
    (tmp_path / "conn.log").write_bytes(zeek_tsv(RECORDS[:5]) + b"broken\n" + zeek_tsv(RECORDS[5:9], False))
    ((records, cells),) = logs.read_pieces(tmp_path / "conn.log", ReadCounts(), keep_cells=True)
    assert cells.columns == FRAME.columns
    assert cells["uid"].to_list() == records["uid"].astype(str).tolist()
    assert len(records) == 9
