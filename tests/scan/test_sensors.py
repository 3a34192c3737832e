"""One synthetic capture as each sensor records it: by the real meter where one installs."""

import numpy as np
import pytest
from support import captures, sensor_logs
from support.captures import UDP, Connection, Segment
from support.scan_detectors import small

from redan import InputError
from redan.data import read_table
from redan.data.flows.mapping import read_mapping
from redan.scan import logs
from redan.scan.logs import ReadCounts, read_log, read_pieces
from redan.scan.records import ConnState, address_text
from redan.scan.watch import Watcher

SCANNER = "198.51.100.7"


def probe(at, port, source_port=61_000):
    """A half-open probe. The first ports are closed, and later ones open or filtered."""
    answer = [Segment(at + 0.002, False, 0, "RA")]
    if port == 35:
        answer = [Segment(at + 0.002, False, 0, "SA"), Segment(at + 0.004, True, 0, "R")]
    return Connection([Segment(at, True, 0, "S"), *answer * (port < 38)], source_port, port, source=SCANNER)


def visit(at, number):
    steps = [(True, 0, "S"), (False, 0, "SA"), (True, 0, "A"), (True, 200, "PA"), (False, 900, "PA")]
    steps += [(True, 0, "FA"), (False, 0, "FA"), (True, 0, "A")]
    packets = [Segment(at + 0.01 * step, *packet) for step, packet in enumerate(steps)]
    return Connection(packets, 50_000 + number, 443, target=f"203.0.113.{number + 1}")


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
