"""The presets, against real meters that read synthetic captures before and after an evasion."""

import tomllib
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import captures, sensor_logs
from support.captures import TCP, UDP, Connection, Segment
from support.numeric_problems import dense
from support.presets import edit, extremes, preset, table_of

import redan
from redan.auditor.binding import bind_rules
from redan.data import align, read_table, table_from
from redan.models.detector import Options
from redan.rules.edits import apply
from redan.rules.presets import default_preset
from redan.rules.resolve import resolve
from redan.rules.schema import parse_rules
from redan.search.boxes.reach import reach
from redan.training.fit import fit

RA_FIELDS = (
    "stime proto saddr sport daddr dport state dur pkts spkts dpkts bytes sbytes dbytes rate srate drate "
    "load sload dload smeansz dmeansz sappbytes dappbytes smaxsz dmaxsz sminsz dminsz"
)
# How each sensor meters connections, and its column of source ports.
METERS = {
    "argus": (lambda flows, capture: captures.argus(capture, RA_FIELDS), "Sport"),
    "nfdump": (lambda flows, capture: captures.nfdump(capture, "-B"), "sp"),
    "nfstream": (lambda flows, capture: captures.nfstream(capture), "src_port"),
    # These two are not the real sensors.
    "suricata": (lambda flows, capture: sensor_logs.suricata(flows), "src_port"),
    "vpc": (lambda flows, capture: sensor_logs.vpc(flows), "srcport"),
}


def connection(rng, number):
    """By turns, an exchange over TCP, one over UDP, and a probe that is refused."""
    steps = [(True, 0, "S"), (False, 0, "RA")]
    if number % 3 < 2:
        steps = [(True, 0, "S"), (False, 0, "SA"), (True, 0, "A")] if number % 3 == 0 else [(True, 30, "")]
        steps += [(rng.random() < 0.5, int(rng.integers(1, 900)), "PA") for _ in range(rng.integers(1, 6))]
    times = np.cumsum([0, *rng.integers(1, 900, len(steps) - 1)]) / 1000
    packets = [Segment(at, *step) for at, step in zip(times, steps, strict=True)]
    return Connection(packets, 20_000 + number, proto=UDP if number % 3 == 1 else TCP)


def evasion(rng, flow, both_ends):
    """The connection with a pause, padding, and new packets that the responder may answer."""
    if flow.packets[-1].flags == "RA":
        return flow._replace(packets=[flow.packets[0], flow.packets[1]._replace(seconds=2.0)])
    pause, paused = rng.integers(2) * rng.integers(3000) / 1000, rng.integers(1, len(flow.packets))
    padding = int(rng.integers(2) * rng.integers(300))
    packets = [
        packet._replace(
            seconds=packet.seconds + pause * (at >= paused),
            payload=packet.payload + padding * (packet.payload > 0 and (packet.forward or both_ends)),
        )
        for at, packet in enumerate(flow.packets)
    ]
    answered = not all(packet.forward for packet in packets)
    for _ in range(rng.integers(4)):
        packets.append(Segment(packets[-1].seconds + rng.integers(900) / 1000, True, int(rng.integers(1400))))
        if answered and (both_ends or flow.proto == TCP) and rng.random() < 0.6:
            packets.append(Segment(packets[-1].seconds + 0.002, False, both_ends * int(rng.integers(1400))))
    return flow._replace(packets=packets)


def appending(rng, flow):
    """The connection with equal new packets, some of which are acknowledged."""
    packets, size, gap = list(flow.packets), int(rng.integers(1400)), rng.integers(900) / 1000
    for _ in range(rng.integers(1, 4) * (packets[-1].flags != "RA")):
        packets.append(Segment(packets[-1].seconds + gap, True, size))
        packets += [Segment(packets[-1].seconds, False)] * (flow.proto == TCP and size % 2)
    return flow._replace(packets=packets)


def metered(name, flows, folder):
    meter, source_port = METERS[name]
    (folder / "flows").write_bytes(meter(flows, captures.write_capture(folder / "flows.pcap", flows)))
    table = read_table(folder / "flows", need_labels=False)
    ports = table.side[source_port].cast(pl.Int64).to_numpy()
    table = table.take(np.argsort(ports)[-len(flows) :])
    if name in ("argus", "nfstream"):
        numeric = (column.name for column in table.side if column.dtype.is_numeric())
        own = (*table.columns, "IsTcp", "IsRefused")
        table = align(table, (*table.names, *(name for name in numeric if name in own)), None)[0]
    return table


def assert_within_ranges(threat, X, values, truth):
    """Each row's edit is allowed, and every cell of `truth` is its formula's value or inside its range."""
    columns = np.array([threat.names.index(name) for name in values])
    proposals = dense(0, columns, np.array(list(values.values()), float).T)
    proposals = replace(proposals, row=np.arange(len(truth)))
    assert apply(threat, X, proposals).valid.all()
    low, high = (side[:, : truth.shape[1]] for side in extremes(threat, X, proposals, mixtures=20))
    room = 1e-4 * np.minimum(np.abs(truth), 1e6) + 1e-6
    outside = (truth < low - room) | (truth > high + room) | (np.isnan(low) != np.isnan(truth))
    assert not [(row, threat.names[column]) for row, column in np.argwhere(outside)]


@pytest.mark.parametrize(
    ("name", "how"), [*product(METERS, ["one end", "both ends"]), ("argus", "append"), ("nfstream", "append")]
)
def test_every_column_follows_as_the_meter_records_it(tmp_path, name, how):
    both_ends = how == "both ends"
    rng = np.random.default_rng(1)
    flows = [connection(rng, number) for number in range(24)]
    edited = [appending(rng, flow) if how == "append" else evasion(rng, flow, both_ends) for flow in flows]
    before, after = metered(name, flows, tmp_path), metered(name, edited, tmp_path)
    after = align(after, tuple(column for column in before.names if column != "id"), None)[0]
    before = before.keep(after.names)
    threat, table = preset(name + "+both-ends" * both_ends, before)
    values = {
        name: cells for name, cells, free in zip(after.names, after.X.T, threat.free, strict=False) if free
    }
    if name == "argus":
        values["more_resp_pkts"] = (after.X - before.X)[:, after.position["DstPkts"]]
    if how == "append":
        values["append"] = np.ones(len(flows))
    assert_within_ranges(threat, table.X, values, after.X.astype(float))


@pytest.mark.parametrize("release", ["0.2.0", "0.5.0"])
def test_every_column_follows_as_the_python_cicflowmeter_recorded_it(release):
    frame = pl.read_csv(Path(__file__).parent / f"python_cicflowmeter/{release}.csv.gz")
    actions = frame.select("delay", "packets", "payload", "padding")
    before, after = (table_from(half.drop(actions.columns)) for half in frame.iter_slices(len(frame) // 2))
    threat, table = preset("cicflowmeter", before)
    # For a rate over no time, an audit takes what the table's own rows have.
    lasts = after.X[:, after.position["flow_duration"]] > 0
    values = actions.head(len(after)).filter(lasts).to_dict(as_series=False)
    assert_within_ranges(threat, table.X[lasts], values, after.X[lasts])


def zeek_table():
    """A connection that was answered, one that was refused, and a UDP exchange."""
    counts = {"duration": 1, "orig_pkts": 2, "orig_bytes": 0, "resp_pkts": 2, "resp_bytes": 0}
    records = [
        counts
        | {"proto=tcp": tcp, "proto=udp": 1 - tcp, "conn_state=REJ": refused, "conn_state=SF": 1 - refused}
        for tcp, refused in ((1, 0), (1, 1), (0, 0))
    ]
    return table_of(records, categories={"proto": ("tcp", "udp"), "conn_state": ("REJ", "SF")})


@pytest.mark.parametrize(
    ("name", "values", "allowed"),
    [
        ("zeek", {"resp_bytes": 10}, [False, False, False]),
        ("zeek", {"resp_pkts": 3}, [False, False, False]),
        ("zeek", {"resp_pkts": 3, "orig_pkts": 3}, [True, True, False]),
        ("zeek+both-ends", {"resp_pkts": 3}, [True, True, True]),
        ("zeek+both-ends", {"resp_bytes": 10}, [True, False, True]),
    ],
)
def test_who_may_write_the_replies(name, values, allowed):
    threat, table = preset(name, zeek_table())
    assert [edit(threat, table.X, row, values).valid[0] for row in range(3)] == allowed


@pytest.mark.parametrize(
    ("name", "replies"), [("suricata", "flow.bytes_toclient"), ("nfstream", "dst2src_bytes")]
)
def test_a_port_that_refused_sends_no_payload(tmp_path, name, replies):
    rng = np.random.default_rng(0)
    before = metered(name, [connection(rng, number) for number in range(3)], tmp_path)
    threat, table = preset(f"{name}+both-ends", before)
    sizes = before.X[:, before.position[replies]]
    assert [edit(threat, table.X, row, {replies: sizes[row] + 9}).valid[0] for row in (0, 2)] == [True, False]


@pytest.mark.parametrize(
    ("name", "values", "allowed"),
    [
        ("argus", {"TotPkts": 4, "SrcBytes": 174, "more_resp_pkts": 1}, [True, True, False]),
        ("argus", {"TotPkts": 3, "SrcBytes": 102}, [False, False, True]),
        ("argus+both-ends", {"DstBytes": 200}, [True, False, True]),
    ],
)
def test_argus_sees_the_protocol_and_refusals_that_the_model_does_not_read(name, values, allowed):
    frame = pl.DataFrame(
        {"Proto": ["tcp", "tcp", "udp"], "State": ["S_SA", "S_RA", "CON"], "label": [1, 1, 0]}
    )
    frame = frame.with_columns(Dur=1.0, TotPkts=2, TotBytes=120, SrcBytes=60)
    bound, _, threat = bind_rules(lambda X: np.ones(len(X)), table_from(frame), Options(), name)
    assert [edit(threat, bound.table.X, row, values).valid[0] for row in range(3)] == allowed


def nprobe_rows(real_data):
    table = read_table(real_data / "other-flows/nf-bot-iot-v2.csv.gz")
    return table.take(np.unique(table.X, axis=0, return_index=True)[1])


def test_longer_floods_that_nprobe_recorded_lie_in_the_ranges_of_shorter_ones(real_data):
    table = nprobe_rows(real_data)
    cells = dict(zip(table.names, table.X.T, strict=True))
    floods = np.flatnonzero(
        (cells["LONGEST_FLOW_PKT"] == 28) & (cells["OUT_PKTS"] == 0) & (cells["L7_PROTO"] == 188)
    )
    short, long = np.random.default_rng(0).choice(floods, (2, 3000))
    duration = (4_294_967 - cells["FLOW_DURATION_MILLISECONDS"]) % 4_294_967
    grows = (cells["IN_PKTS"][long] > cells["IN_PKTS"][short]) & (duration[long] > duration[short])
    short, long = short[grows], long[grows]
    assert len(short) > 300
    threat, table = preset("nf-v2", table)
    values = {name: cells[name][long] for name in ("IN_PKTS", "IN_BYTES")}
    values["more_duration"] = duration[long] - duration[short]
    assert_within_ranges(threat, table.X[short], values, table.X[long, : len(cells)])


def test_nprobe_records_a_time_to_live_from_the_second_packet_on():
    record = {"IN_PKTS": 1, "IN_BYTES": 44, "OUT_PKTS": 0, "OUT_BYTES": 0, "MIN_TTL": 0}
    threat, table = preset("nf-v2", table_of([record | {"FLOW_DURATION_MILLISECONDS": 0}]))
    assert reach(threat, table.X, 1.0).high[0, 4] >= 255
    assert not edit(threat, table.X, 0, {"more_duration": 500}).valid[0]


def test_a_mapping_gives_any_table_the_preset(tmp_path):
    frame = pl.DataFrame({"ms": [5.0, 80], "n": [2, 3], "size": [120, 400], "ttl": [60, 64]})
    mapping = 'sizes = "ip"\ntime_unit = "ms"\none_way = true\n'
    (tmp_path / "map.toml").write_text(mapping + 'duration = "ms"\norig_pkts = "n"\norig_bytes = "size"\n')
    rules = parse_rules(tomllib.loads(redan.draft_rules(frame, preset=str(tmp_path / "map.toml"))), "")
    table = table_from(frame)
    threat = resolve(rules, table, "")
    assert edit(threat, table.X, 0, {"ms": 3005, "n": 3, "size": 148}).cost[0] == 3
    assert not edit(threat, table.X, 0, {"n": 3, "size": 147}).valid[0]


def test_the_rates_and_means_of_unsw_nb15_are_those_of_argus():
    names = ["dur", "spkts", "dpkts", "sbytes", "dbytes", "rate", "sload", "dload", "smean", "dmean"]
    # Synthetic: 5 and 3 packets in 2 s, and then with 1 more packet of 100 bytes, in 4 s.
    before, after = (2, 5, 3, 502, 200, 3.5, 1608, 536, 100, 67), (4, 6, 3, 602, 200, 2, 1004, 268, 100, 67)
    threat, table = preset("unsw-nb15", table_of([dict(zip(names, before, strict=True))]))
    assert_within_ranges(threat, table.X, {"dur": [4], "spkts": [6], "sbytes": [602]}, np.array([after]))


@pytest.mark.parametrize(
    ("pattern", "name"), [("ton-iot/*.parquet", "ton-iot"), ("other-flows/nf-*", "nf-v2")]
)
def test_published_tables_get_their_presets(real_data, pattern, name):
    table = read_table(sorted(real_data.glob(pattern)))
    table = table.take(np.arange(0, len(table), len(table) // 4000))
    result = redan.audit(fit(table, "xgboost", {"n_estimators": 10}), table, limit=10, jobs=1)
    assert default_preset(table) == name
    assert result.summary["detected"] > result.summary["open"]
