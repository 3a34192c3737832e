"""Flow presets, against a packet-level meter and on synthetic records."""

import itertools
import subprocess

import numpy as np
import polars as pl
import pytest
from support.flow_meter import Packet, argus_file, attacked, measure, random_packets
from support.numeric_problems import dense
from support.presets import edit, extremes, preset, table_of

import redan
from redan.core.errors import InputError
from redan.data import align, read_table, table_from
from redan.data.flows.argus import FEATURES
from redan.rules.edits import apply
from redan.rules.presets import PRESETS
from redan.rules.wording import sentences
from redan.search.boxes.reach import reach
from redan.training.fit import fit


def attacks(rng, flows):
    count = rng.integers(0, 6, len(flows))
    delay = np.where(count > 0, (10 ** rng.uniform(-3, 1.6, len(flows))).round(3), 0)
    payload, padding = rng.integers(0, 200, (2, len(flows))) * rng.integers(0, 2, (2, len(flows)))
    return np.stack([delay, count, payload * (count > 0), padding], axis=1)


@pytest.mark.parametrize("original", [True, False])
def test_cicflowmeter_columns_follow_the_packets(original):
    rng = np.random.default_rng(0)
    flows = [random_packets(rng) for _ in range(400)]
    threat, table = preset("cicflowmeter", table_of([measure(flow, original) for flow in flows]))
    actions = attacks(rng, flows)
    truth = table_of(
        [
            measure(attacked(f, d, int(k), s, p), original)
            for f, (d, k, s, p) in zip(flows, actions, strict=True)
        ]
    ).X
    width = truth.shape[1]
    every = dense(0, np.arange(width, width + 4), actions)
    every = type(every)(np.arange(len(flows)), every.start, every.column, every.value)
    low, high = (side[:, :width] for side in extremes(threat, table.X, every))
    np.testing.assert_array_equal(np.isnan(truth), np.isnan(low))
    room = 1e-7 * np.abs(truth) + 1e-4
    assert not ((truth < low - room) | (truth > high + room)).any()
    ranged = {table.names[column] for column in np.flatnonzero((high > low).any(axis=0))}
    assert all(name.startswith(("idle", "active")) or "_b_" in name or "blk" in name for name in ranged)
    assert apply(threat, table.X, every).valid.mean() > 0.95


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_any_subset_of_cicflowmeter_columns_is_covered(seed, original):
    rng = np.random.default_rng(seed)
    flows = [random_packets(rng) for _ in range(60)]
    records = [measure(flow, original) for flow in flows]
    names = [name for name in records[0] if rng.random() < (0.3 if seed % 2 else 0.8)]
    threat, table = preset("cicflowmeter", table_of(records, names))
    for row, (delay, count, payload, padding) in enumerate(attacks(rng, flows)):
        after = measure(attacked(flows[row], delay, int(count), payload, padding), original)
        if after["flow_duration"] <= 120e6:
            box = reach(threat, table.X[row : row + 1], max(delay, count, payload / 10, padding / 10))
            truth = table_of([after], names).X[0]
            low, high, missing = (part[0, : len(names)] for part in (box.low, box.high, box.missing))
            inside = (low <= truth * (1 + 1e-7) + 1e-4) & (truth * (1 - 1e-7) - 1e-4 <= high)
            assert np.where(np.isnan(truth), missing, inside).all()


def argus_record(seconds, packets, sent, received):
    total = sent + received
    rates = (total / seconds, packets / seconds) if seconds else (np.nan, np.nan)
    return dict(
        zip(FEATURES, (seconds, packets, sent, received, total, *rates, total / packets), strict=True)
    )


def test_argus_edits_are_flows_and_read_as_sentences():
    threat, table = preset("argus", table_of([argus_record(0, 1, 62, 0)]))
    held = edit(threat, table.X, 0, {"Dur": 2.1, "TotPkts": 4, "SrcBytes": 262})
    assert held.valid[0]
    assert held.cost[0] == 3
    np.testing.assert_allclose(held.X[0, :8], list(argus_record(2.1, 4, 262, 0).values()))
    assert sentences(threat, table.X, held.changes) == [
        "hold 2.1 s longer, send 3 more packets, send 200 more bytes"
    ]
    for impossible in ({"Dur": 1}, {"TotPkts": 2}, {"SrcBytes": 2000}, {"SrcBytes": 61}):
        assert not edit(threat, table.X, 0, impossible).valid[0]


def test_every_subset_of_argus_columns_is_covered():
    before, after = argus_record(1.5, 4, 300, 100), argus_record(3.5, 6, 450, 150)
    for names in itertools.chain(*(itertools.combinations(FEATURES, size) for size in (1, 2, 4, 7))):
        threat, table = preset("argus+both-ends", table_of([before], names))
        box, truth = reach(threat, table.X, 2.0), np.array([after[name] for name in names])
        assert (box.low[0, : len(names)] <= truth * (1 + 1e-12)).all()
        assert (box.high[0, : len(names)] >= truth * (1 - 1e-12)).all()


def test_zeek_adds_headers_and_keeps_a_silent_responder_silent():
    record = {"duration": 0, "orig_pkts": 1, "orig_bytes": 0, "orig_ip_bytes": 28, "resp_pkts": 0}
    record |= {"resp_bytes": 0, "resp_ip_bytes": 0}
    records = [record | {"proto=TCP": tcp, "proto=UDP": 1 - tcp} for tcp in (1, 0)]
    threat, table = preset("zeek", table_of(records, categories={"proto": ("TCP", "UDP")}))
    for row, header in enumerate((40, 28)):
        sent = edit(threat, table.X, row, {"duration": 1, "orig_pkts": 3, "orig_bytes": 10})
        assert sent.valid[0]
        assert sent.X[0, table.position["orig_ip_bytes"]] == 28 + 10 + 2 * header
    for impossible in ({"resp_pkts": 1}, {"resp_bytes": 1}, {"duration": 1}):
        assert not edit(threat, table.X, 0, impossible).valid[0]


RA_FIELDS = (
    "stime proto saddr sport daddr dport dur runtime pkts spkts dpkts bytes sbytes dbytes rate srate drate "
    "load sload dload smeansz dmeansz appbytes sappbytes dappbytes smaxsz dmaxsz sminsz dminsz sttl sjit"
)
RA_DERIVED = (
    *("RunTime", "Rate", "SrcRate", "DstRate", "Load", "SrcLoad", "DstLoad", "sMeanPktSz", "dMeanPktSz"),
    *("TotAppByte", "SAppBytes", "DAppBytes", "sMaxPktSz", "dMaxPktSz", "sMinPktSz", "dMinPktSz"),
)


def metered(folder, flows, read, without=()):
    """The table of Argus's own records of the flows, for a model that also reads the columns `read`."""
    fields = [field for field in RA_FIELDS.split() if field not in without]
    export = [
        "ra",
        "-X",
        "-n",
        "-u",
        "-c",
        ",",
        "-L0",
        "-r",
        argus_file(folder, flows),
        "-s",
        *fields,
        "-",
        "udp",
    ]
    (folder / "flows.csv").write_bytes(subprocess.run(export, check=True, capture_output=True).stdout)
    table = read_table(folder / "flows.csv", need_labels=False)
    table = table.take(np.argsort(table.side["Sport"].to_numpy()))
    return align(table, (*table.names, *read), None)[0]


@pytest.mark.parametrize("has_packets_each_way", [True, False])
def test_the_columns_of_ra_follow_as_the_real_argus_meters_them(tmp_path, has_packets_each_way):
    rng = np.random.default_rng(0)

    def packets(start, count):
        times = start + np.cumsum(rng.integers(1, 500, count)) / 1000
        return [(time, bool(rng.random() < 0.6), int(rng.integers(200))) for time in times]

    flows = [[(0.0, True, 20), *packets(0, rng.integers(6))] for _ in range(40)]
    longer = [flow + packets(flow[-1][0], rng.integers(1, 4)) for flow in flows]
    read = (*RA_DERIVED, "sTtl", *(("SrcPkts", "DstPkts") if has_packets_each_way else ()))
    before = metered(tmp_path, flows, read, without=() if has_packets_each_way else ("spkts", "dpkts"))
    after = metered(tmp_path, longer, read)
    threat, table = preset("argus+both-ends", before)
    assert [table.names[column] for column in np.flatnonzero(threat.frozen)] == ["sTtl", "IsTcp"]
    width = len(after.names)
    for row, truth in enumerate(after.X):
        values = {name: truth[after.position[name]] for name in ("Dur", "TotPkts", "SrcBytes", "DstBytes")}
        values["more_resp_pkts"] = sum(not forward for _, forward, _ in longer[row][len(flows[row]) :])
        assert edit(threat, table.X, row, values).valid[0]
        columns = np.array([threat.names.index(name) for name in values])
        proposal = dense(row, columns, np.array([list(values.values())], float))
        low, high = (side[0, :width] for side in extremes(threat, table.X, proposal, mixtures=60))
        room = 1e-4 * np.abs(truth)
        np.testing.assert_array_equal(np.isnan(low), np.isnan(truth))
        assert not ((truth < low - room) | (truth > high + room)).any()


def test_a_column_of_ra_that_the_preset_cannot_describe_is_refused(tmp_path):
    table = metered(tmp_path, [[(0.0, True, 20), (1.0, True, 0), (1.5, True, 0)]], ["SrcJitter"])
    with pytest.raises(InputError, match="cannot tell how 'SrcJitter'"):
        PRESETS["argus"](table)


@pytest.mark.parametrize("unset", [np.nan, 0.0])
def test_holding_a_connection_open_sets_its_unset_cells(unset):
    record = {"duration": unset, "orig_bytes": unset, "resp_bytes": unset, "orig_pkts": 1, "resp_pkts": 0}
    record |= {"orig_ip_bytes": 28 + 500, "resp_ip_bytes": 0, "proto=udp": 1}
    threat, table = preset("zeek", table_of([record], categories={"proto": ("udp",)}))
    padded = edit(threat, table.X, 0, {"more_orig_bytes": 10})
    np.testing.assert_array_equal(padded.X[0, :6], [unset, unset, unset, 1, 0, 538])
    assert edit(threat, table.X, 0, {"more_duration": 2, "orig_pkts": 2}).X[0, [0, 2]].tolist() == [2, 0]
    # Zeek now logs the 500 bytes of the first packet too, which cost nothing.
    assert reach(threat, table.X, 1.0).high[0, table.position["orig_bytes"]] >= 600


def test_a_preset_for_the_same_quantities_under_other_names_is_refused():
    table = table_of([{"duration": 2.5, "src_bytes": 70, "src_pkts": 3}])
    with pytest.raises(InputError, match=r"would freeze \('src_bytes', 'src_pkts'"):
        PRESETS["zeek"](table)


@pytest.mark.parametrize(
    ("unit", "per_microsecond", "has_rates"),
    [("seconds", 1e-6, True), ("seconds", 1e-6, False), ("milliseconds", 1e-3, True)],
)
def test_cicflowmeter_in_other_units_is_refused(unit, per_microsecond, has_rates):
    rng = np.random.default_rng(0)
    records = [measure(random_packets(rng), original=True) for _ in range(20)]
    records = [record | {"flow_duration": record["flow_duration"] * per_microsecond} for record in records]
    names = [name for name in records[0] if has_rates or not name.endswith("_s")]
    with pytest.raises(InputError, match=f"its times in {unit}"):
        PRESETS["cicflowmeter"](table_of(records, names))


def argus_frame():
    """Synthetic records of `ra`, of flows that last under a second."""
    rng = np.random.default_rng(0)
    start, duration = 1.7e9 + np.arange(80.0), rng.uniform(0.01, 0.9, 80).round(6)
    packets = rng.integers(2, 30, 80)
    sent = packets * 60 + rng.integers(500, size=80)
    times = {"StartTime": start, "LastTime": start + duration, "Rate": (packets - 1) / duration}
    counts = {"Dur": duration, "TotPkts": packets, "TotBytes": sent + 60, "SrcBytes": sent}
    return pl.DataFrame(times | counts).with_columns(Proto=pl.lit("tcp"), Dir=pl.lit("->"))


@pytest.mark.parametrize(
    ("change", "absent", "sign"),
    [
        (pl.col("Dur") * 1e3, ["Rate"], "that LastTime implies"),
        (pl.col("Dur") / 60, ["LastTime"], "that Rate implies"),
        (pl.col("Dur") * 1e6, ["Rate", "LastTime"], "too long"),
        (pl.col("TotBytes", "SrcBytes") * 8, [], "multiple of 8"),
        (pl.col("TotBytes", "SrcBytes") / 1024, [], "fractions"),
        (pl.col("TotBytes", "SrcBytes") // 1024, [], "too small"),
    ],
)
def test_argus_in_other_units_is_refused(change, absent, sign):
    frame = argus_frame().drop(absent)
    PRESETS["argus"](table_from(frame))
    with pytest.raises(InputError, match=sign):
        PRESETS["argus"](table_from(frame.with_columns(change)))


@pytest.mark.parametrize(("name", "factor"), [("duration", 1e3), ("duration", 1e6), ("orig_ip_bytes", 8)])
def test_real_zeek_records_in_other_units_are_refused(real_data, name, factor):
    table = read_table([real_data / "iot23/mixed-sample.tsv.gz"])
    table.X[:, table.position[name]] *= factor
    with pytest.raises(InputError, match=f"needs seconds and bytes.*'{name}'"):
        PRESETS["zeek"](table)


def test_the_java_meters_backward_bulks_and_the_connection_time_follow_forward_packets():
    flow = [Packet(1e5 * number, number % 2 == 0, 100, 20) for number in range(3)]
    record = measure(flow, original=True) | {"subflow_fwd_pkts": 0, "Total Connection Flow Time": 9e6}
    threat, table = preset("cicflowmeter", table_of([record]))
    box = reach(threat, table.X, 1.0)
    # A fourth packet with payload makes a bulk of all four, which that meter books as backward.
    assert box.high[0, table.position["bwd_pkts_b_avg"]] >= 4
    assert box.high[0, table.position["bwd_byts_b_avg"]] >= 310
    assert box.high[0, table.position["Total Connection Flow Time"]] == pytest.approx(10e6)


@pytest.mark.parametrize("name", ["argus", "zeek", "cicflowmeter"])
def test_a_preset_for_other_data_is_refused(name):
    with pytest.raises(InputError, match="none of the columns"):
        PRESETS[name](table_of([{"entropy": 3.5}]))


@pytest.mark.parametrize(
    "pattern",
    ["iot23/34-1*", "cicids2017/cicids2017_sample*", "cicids2017-improved/B*", "cse-cic-ids2018-tiny/*.csv"],
)
def test_real_flows_are_audited_with_no_rules_file(real_data, pattern):
    table = read_table(sorted(real_data.glob(pattern)))
    model = fit(table, "xgboost", {"n_estimators": 20})
    rows = redan.audit(model, table, limit=20, jobs=1).rows
    assert (rows["status"] == "open").mean() < 0.2
    for row in rows.filter(status="evaded").iter_rows(named=True):
        cells = table.X[np.searchsorted(table.rows, row["row"])]
        edited = [row["edits"].get(name, cell) for name, cell in zip(table.names, cells, strict=True)]
        assert model.lowered.score(np.array([edited], float))[0] <= model.threshold


def test_the_dummies_of_a_frozen_column_are_frozen_by_name():
    record = {"duration": 1, "orig_pkts": 2, "orig_bytes": 9, "resp_pkts": 1, "resp_bytes": 0}
    rules = PRESETS["zeek"](table_of([record | {"proto_tcp": 1, "history_length": 7}]))
    assert [entry.names for entry in rules.features if entry.allow == "none"] == [["resp_bytes", "proto_tcp"]]
