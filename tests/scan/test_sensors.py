"""One synthetic capture as each sensor records it: by the real meter where one installs."""

import json
from datetime import UTC, datetime
from threading import Event

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.tree import DecisionTreeClassifier
from support import captures, sensor_logs
from support.captures import UDP, Connection, Segment
from support.scan_detectors import small
from support.sensor_logs import SCANNER, probe, visit

import redan
from redan import InputError
from redan.data import TIME, read_table
from redan.data.flows.layouts import LAYOUTS, FlowSummary
from redan.data.flows.mapping import read_mapping
from redan.data.flows.records import PreparedFlows
from redan.data.raw_table import RawTable
from redan.scan import logs
from redan.scan.logs import ReadCounts, read_log, read_pieces
from redan.scan.records import ConnState, address_text
from redan.scan.watch import Watcher


def lookup(at, number):
    return Connection([Segment(at, True, 30), Segment(at + 0.01, False, 90)], 40_000 + number, 53, UDP)


CONNECTIONS = [
    flow for k in range(20) for flow in (probe(9 * k, 21 + k), lookup(9 * k + 2, k), visit(9 * k + 4, k))
]
STATES = [
    state for k in range(20) for state in ("S0" if k > 16 else "RSTO" if k == 14 else "REJ", "SF", "SF")
]
NF_HEADER = (
    "FLOW_START_MILLISECONDS,FLOW_END_MILLISECONDS,IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,"
    "PROTOCOL,other,IN_PKTS,IN_BYTES,CLIENT_TCP_FLAGS,OUT_PKTS,OUT_BYTES,SERVER_TCP_FLAGS"
)
UNSW_HEADER = "Stime,Ltime,srcip,sport,dstip,dsport,proto,dur,Spkts,sbytes,one,Dpkts,dbytes,other"
CUSTOM_VPC = "start end dstaddr srcaddr dstport srcport protocol tcp-flags bytes packets log-status"
WRITTEN = {
    "suricata": sensor_logs.suricata(CONNECTIONS),
    "vpc-custom": sensor_logs.vpc(CONNECTIONS, CUSTOM_VPC),
    "nf-v3": sensor_logs.two_way(CONNECTIONS, NF_HEADER),
    "vpc": sensor_logs.vpc(CONNECTIONS),
    "vpc-headerless": sensor_logs.vpc(CONNECTIONS).partition(b"\n")[2],
    "unsw-nb15": sensor_logs.two_way(CONNECTIONS, UNSW_HEADER),
}
METERED = {
    "argus": captures.argus,
    "nfdump": captures.nfdump,
    "nfstream": captures.nfstream,
    "nfdump-joined": lambda capture: captures.nfdump(capture, "-b"),
}
# These do not record how a connection closed.
UNFLAGGED = ("vpc", "vpc-headerless", "unsw-nb15", "nfdump-joined")


def saved(folder, text):
    (folder / "flows").write_bytes(text)
    return folder / "flows"


def alerts(log):
    return [
        (alert["source"], alert["target"], alert["reason"], alert["port"])
        for alert in Watcher(small()).read(log)
    ]


@pytest.mark.parametrize("sensor", [*WRITTEN, *METERED])
def test_the_same_scan_gives_the_same_alert_from_every_sensor(tmp_path, sensor):
    expected = alerts(saved(tmp_path, WRITTEN["suricata"]))
    assert {alert[:2] for alert in expected} == {(SCANNER, "192.0.2.2")}
    text = WRITTEN.get(sensor) or METERED[sensor](captures.write_capture(tmp_path / "a.pcap", CONNECTIONS))
    counts = ReadCounts()
    records = read_log(saved(tmp_path, text), counts=counts)
    assert not counts.unreadable
    # With times in whole seconds, the alert may come at another probe.
    compared = slice(-1 if sensor.startswith("vpc") else None)
    assert [alert[compared] for alert in alerts(tmp_path / "flows")] == [expected[0][compared]]
    assert [address_text(low) for low in records["source"]] == [flow.source for flow in CONNECTIONS]
    for forward, side in ((True, "orig"), (False, "resp")):
        sides = [sensor_logs.side(flow, forward)[:2] for flow in CONNECTIONS]
        assert records[[f"{side}_pkts", f"{side}_ip_bytes"]].tolist() == sides
    states = [ConnState(state).name for state in records["state"]]
    closed = {"S1": "SF", "S2": "SF"} if sensor in UNFLAGGED else {}
    assert [closed.get(state, state) for state in states] == STATES


@pytest.mark.parametrize(("fields", "options"), [(CUSTOM_VPC, 0), (sensor_logs.VPC_DEFAULT, 4)])
def test_a_probe_from_a_low_port_is_not_taken_for_a_reply(tmp_path, fields, options):
    flow = probe(0, 30, source_port=20)
    flow.packets[0] = flow.packets[0]._replace(payload=options)
    (record,) = read_log(saved(tmp_path, sensor_logs.vpc([flow], fields)))
    assert (address_text(record["source"]), record["state"]) == (SCANNER, ConnState.REJ)


@pytest.mark.parametrize("fields", [CUSTOM_VPC, sensor_logs.VPC_DEFAULT])
def test_a_server_of_which_only_the_replies_are_exported_is_no_scanner(tmp_path, fields):
    flows = [visit(at, at)._replace(target="203.0.113.1") for at in range(40)]
    flows += [lookup(at, at) for at in range(200)]
    replies = [flow._replace(packets=[each for each in flow.packets if not each.forward]) for flow in flows]
    lines = sensor_logs.vpc(replies, fields)
    assert {address_text(low) for low in read_log(saved(tmp_path, lines))["source"]} == {"192.0.2.1"}
    assert alerts(tmp_path / "flows") == []


@pytest.mark.parametrize(
    ("steps", "port", "state"),
    [
        # A SYN with no options, and the answers of an open port and of a closed one.
        ([(True, 0), (False, 4), (True, 0)], 22, "RSTO"),
        ([(True, 0), (False, 4), (False, 4), (False, 4)], 22, "S1"),
        ([(True, 0), (False, 0), (True, 0)], 65_000, "RSTO"),
        # A monitor that connects and closes.
        ([(True, 20), (False, 20), (True, 12), (True, 12), (False, 12), (True, 12)], 22, "S1"),
    ],
)
def test_without_flags_the_sizes_and_counts_show_who_called(tmp_path, steps, port, state):
    flow = Connection([Segment(0, *step) for step in steps], 50_000, port, source=SCANNER)
    (record,) = read_log(saved(tmp_path, sensor_logs.vpc([flow])))
    assert (address_text(record["source"]), ConnState(record["state"]).name) == (SCANNER, state)


@pytest.mark.parametrize("separator", ",;")
def test_the_published_unsw_files_have_no_header(tmp_path, separator):
    # Synthetic, in the published layout.
    line = "10.0.0.{},1390,10.0.1.1,53,udp,CON,0.5,132,164,31,29,0,0,dns,1056,1312,2,2,0,0,0,0,66,82,0,0,0,0,"
    line += "1421927414,1421927414,0.017,0.013,0,0,0,0,0,0,0,0,3,7,1,3,1,1,1,{}\r\n"
    log = saved(
        tmp_path,
        f"\ufeff{line.format(1, ',0')}{line.format(2, 'Generic,1')}".replace(",", separator).encode(),
    )
    table = read_table(log)
    assert (table.y.tolist(), table.X[:, table.position["Dload"]].tolist()) == ([0, 1], [1312, 1312])
    assert "Sload" in redan.draft_rules(log).partition("[derived]\n")[2]
    assert read_log(log)[["ts", "port", "resp_pkts"]].tolist() == [(1421927414, 53, 2)] * 2


def dated(pattern, *days):
    """An nfdump log with a record for each of these days of March."""
    times = [datetime(2024, 3, day, 15, 30, 10, tzinfo=UTC) for day in days]
    rows = (f"{time:{pattern}},0,10.0.0.1,10.0.0.2,{at + 999},53,UDP,1,60\n" for at, time in enumerate(times))
    return f"ts,td,sa,da,sp,dp,pr,ipkt,ibyt\n{''.join(rows)}".encode(), [time.timestamp() for time in times]


@pytest.mark.parametrize(
    ("pattern", "days"),
    [
        ("%m/%d/%Y %I:%M:%S %p", (4, 13)),
        ("%d/%m/%Y %T", (4, 13)),
        ("%d.%m.%Y %T", (4, 5)),
        ("%m/%d/%Y %T", (3,)),
    ],
)
def test_the_dates_show_whether_the_day_or_the_month_comes_first(tmp_path, pattern, days):
    text, times = dated(pattern, *days)
    assert read_log(saved(tmp_path, text))["ts"].tolist() == times
    assert read_table(tmp_path / "flows", need_labels=False).side[TIME].to_list() == times


def test_the_order_of_day_and_month_holds_for_the_rest_of_a_log():
    (first, _), (second, times) = dated("%m/%d/%Y %T", 13), dated("%m/%d/%Y %T", 4)
    reader = logs.reading.ConnectionReader("flows", ReadCounts())
    batches = [*reader.feed(first), *reader.finish(), *reader.feed(second), *reader.finish()]
    assert batches[-1].records["ts"].tolist() == times


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("%m/%d/%Y %T", "'03/04/2024' may start with"),
        ("453%d.6459", "count of days"),
        ("1.7%dE+12", "lost its last"),
    ],
)
def test_times_in_doubt_are_not_guessed(tmp_path, pattern, cause):
    log = saved(tmp_path, dated(pattern, 4, 5, 6, 7)[0] + b"Summary\n4,240,4,0,0,60\n")
    with pytest.raises(InputError, match=cause):
        read_log(log)
    if "/" in pattern:
        table = read_table(log, need_labels=False)
        assert TIME not in table.side
        assert cause in " ".join(table.notes)


def test_files_of_one_table_that_disagree_on_the_order_are_refused():
    layout = LAYOUTS[0]
    summary, raw = FlowSummary(layout), RawTable.of_frame("flows", pl.DataFrame({"a": [1]}))
    summary.add(PreparedFlows(raw, (), date_order="day"))
    with pytest.raises(InputError, match="mix day-first and month-first"):
        summary.add(PreparedFlows(raw, (), date_order="month"))


def followed(model, log, **options):
    stop = Event()
    stop.set()
    return redan.watch(model, log, follow=True, stop=stop, **options)


@pytest.mark.parametrize("sensor", WRITTEN)
def test_following_gives_the_alerts_of_the_finished_log(tmp_path, sensor):
    log = saved(tmp_path, WRITTEN[sensor])
    assert followed(small(), log).alerts == redan.watch(small(), log).alerts != []


@pytest.mark.parametrize(
    ("sensor", "size"),
    [("suricata", "flow.bytes_toserver"), ("vpc", "bytes"), ("nf-v3", "IN_BYTES"), ("unsw-nb15", "sbytes")],
)
def test_a_flow_model_runs_on_each_sensor_s_log(tmp_path, sensor, size):
    model = DecisionTreeClassifier().fit(pd.DataFrame({size: [40.0, 54, 58, 300, 400]}), [0, 0, 0, 0, 1])
    log = saved(tmp_path, WRITTEN[sensor])
    flagged = redan.predict(model, log).rows["flagged"].sum()
    for result in (redan.watch(model, log), followed(model, log)):
        assert (
            sum(alert["extent"]["connections"] for alert in result.alerts if "extent" in alert) == flagged > 0
        )


def test_a_cell_that_a_flow_model_cannot_read_is_counted_and_passed_over(tmp_path):
    model = DecisionTreeClassifier().fit(pd.DataFrame({"tcp-flags": [99.0, 100]}), [1, 0])
    frame = pl.read_csv(WRITTEN["vpc-custom"], separator=" ", infer_schema=False)[1:]

    def watched(damaged):
        flags = frame["tcp-flags"].clone().scatter(list(damaged), "oops")
        return redan.watch(model, saved(tmp_path, frame.with_columns(flags).write_csv().encode()))

    result = watched({0, 31})
    assert (
        sum(alert["extent"]["connections"] for alert in result.alerts if "extent" in alert) == len(frame) - 2
    )
    assert "Passed over 2 lines" in " ".join(result.notes)
    with pytest.raises(InputError, match="oops"):
        watched(range(10, 100))


@pytest.mark.parametrize("size", [200, 1500])
def test_replies_are_joined_across_pieces(tmp_path, monkeypatch, size):
    whole = read_log(saved(tmp_path, WRITTEN["vpc-custom"]))
    monkeypatch.setattr(logs.reading, "PIECE_BYTES", size)
    assert read_log(tmp_path / "flows").tolist() == whole.tolist()
    batches = list(read_pieces(tmp_path / "flows", ReadCounts(), keep_cells=True))
    assert all(len(batch.records) == len(batch.cells) for batch in batches)
    assert sum(len(batch.cells) for batch in batches) == len(
        read_table(tmp_path / "flows", need_labels=False)
    )
    assert sum(np.count_nonzero(batch.records["orig_pkts"]) for batch in batches) == len(whole)


@pytest.mark.parametrize("sensor", ["suricata", "vpc", "nf-v3"])
def test_damaged_lines_are_counted_and_a_log_of_them_is_refused(tmp_path, sensor):
    lines = WRITTEN[sensor].splitlines(keepends=True)
    cut = lines[-1][:-12] + b"\n"
    counts = ReadCounts()
    records = read_log(saved(tmp_path, b"".join([*lines[:30], cut, b"\xff\n", *lines[30:]])), counts=counts)
    assert (len(records), counts.unreadable) == (len(CONNECTIONS), 2)
    assert counts.first_unreadable.endswith("line 31")
    with pytest.raises(InputError, match=r"Most lines .* line 71"):
        read_log(saved(tmp_path, b"".join([*lines[:60], *lines[50:60], *[cut] * 200])))


@pytest.mark.parametrize(
    ("sensor", "rows", "total"),
    [("suricata", 60, "flow.pkts_toserver"), ("vpc", 117, "packets"), ("vpc-headerless", 117, "packets")],
)
def test_a_table_has_a_row_for_each_flow_record(tmp_path, sensor, rows, total):
    table = read_table(saved(tmp_path, WRITTEN[sensor]), need_labels=False)
    assert (table.layout, len(table)) == (sensor.partition("-")[0], rows)
    packets = [
        packet for flow in CONNECTIONS for packet in flow.packets if packet.forward or total == "packets"
    ]
    assert table.X[:, table.position[total]].sum() == len(packets)


@pytest.mark.parametrize("indent", [None, 2])
def test_events_in_one_array_give_the_table_of_their_log(tmp_path, indent):
    log = read_table(saved(tmp_path, WRITTEN["suricata"]), need_labels=False)
    events = json.dumps(list(map(json.loads, WRITTEN["suricata"].splitlines())), indent=indent)
    array = read_table(saved(tmp_path, events.encode()), need_labels=False)
    assert (array.layout, array.names) == (log.layout, log.names)
    np.testing.assert_array_equal(array.X, log.X)


def test_a_table_refuses_a_damaged_event(tmp_path):
    with pytest.raises(InputError, match="line 74, is not an event"):
        read_table(saved(tmp_path, WRITTEN["suricata"] + b'{"timestamp":\n'), need_labels=False)


MAPPING = """sizes = "ip"
time_unit = "s"
ts = "when"
source = "client"
source_port = "from"
target = "server"
port = "to"
proto = "l4"
duration = "took"
orig_pkts = "up n"
orig_bytes = "up size"
orig_flags = "up flags"
resp_pkts = "down n"
resp_bytes = "down size"
resp_flags = "down flags"
"""


def test_any_other_table_is_read_through_a_mapping(tmp_path):
    header = "when,until,client,from,server,to,l4,took,up n,up size,up flags,down n,down size,down flags"
    log, mapping = saved(tmp_path, sensor_logs.two_way(CONNECTIONS, header)), tmp_path / "columns.toml"
    with pytest.raises(InputError, match="--columns"):
        read_log(log)
    mapping.write_text(MAPPING)
    assert [ConnState(state).name for state in read_log(log, sensor=read_mapping(mapping))["state"]] == STATES
    (alert,) = redan.watch(small(), log, columns=mapping).alerts
    assert followed(small(), log, columns=mapping).alerts == [alert]
    assert (alert["source"], alert["reason"]) == (SCANNER, "ports")
    for right, wrong, message in (
        ('"up flags"', '"flags"', "lacks 'flags'"),
        ("orig_pkts", "orig_pkt", "Did you mean 'orig_pkts'"),
        ('sizes = "ip"', "", "lacks 'sizes'"),
        ('"s"', '"h"', "Give one of"),
    ):
        mapping.write_text(MAPPING.replace(right, wrong))
        with pytest.raises(InputError, match=message):
            read_log(log, sensor=read_mapping(mapping))


@pytest.mark.parametrize(
    ("name", "rows", "connections"), [("eve.json", 3512, 3512), ("nfdump.csv", 4593, 2398)]
)
def test_real_logs(real_data, name, rows, connections):
    path, counts = real_data / f"other-flows/{name}.gz", ReadCounts()
    assert (len(read_log(path, counts=counts)), counts.unreadable) == (connections, 0)
    assert len(read_table(path, need_labels=False)) == rows
