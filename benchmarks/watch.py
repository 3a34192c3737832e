"""`redan watch` on one core: speed beside a per-flow loop, memory in a flood, and alarms on real logs.

python -m benchmarks watch [--flows N] [--only speed|alarms]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from xgboost import XGBClassifier

import redan
from benchmarks.support.common import data_folder, print_row
from redan.scan import traffic, training
from redan.scan.detector import ScanDetector
from redan.scan.features import NAMES
from redan.scan.logs import read_log
from redan.scan.probes import SCANNER, Port, Probe, connection, probe
from redan.scan.records import ConnState, Proto, Records, address, address_text, in_order
from tests.support.connection_logs import as_dicts, is_unsolicited, slow_features, zeek_json, zeek_tsv

# The command itself, which then tells its processor time and its peak memory.
CHILD = """
import atexit, re, sys, time
from redan.cli import main
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(time.process_time(), peak(), file=sys.stderr))
main()
"""
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


def watched(model: Path, log: Path) -> tuple[float, float, list[str]]:
    """Processor seconds from start to exit, peak megabytes, and the sources of the alerts."""
    command = [sys.executable, "-c", CHILD, "watch", model, log]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | ONE_THREAD)
    seconds, peak = map(float, done.stderr.split()[-2:])
    return seconds, peak * 1024 / 1e6, [json.loads(line)["source"] for line in done.stdout.splitlines()]


def per_flow_loop(corpus: training.ScanCorpus, trees: int) -> Callable[[Records], None]:
    """The usual pipeline: features in Python, a one-row frame, `predict_proba`."""
    rows = corpus.rows[0]
    model = XGBClassifier(n_estimators=trees, n_jobs=1).fit(pd.DataFrame(rows.X, columns=NAMES), rows.y)

    def loop(records: Records) -> None:
        pasts = defaultdict(list)
        for record in as_dicts(records):
            past = [each for each in pasts[record["source"]] if each["ts"] > record["ts"] - 60]
            pasts[record["source"]] = [*past, record]
            model.predict_proba(pd.DataFrame([slow_features([*past, record])], columns=NAMES, dtype=float))

    return loop


def flood(flows: int) -> Records:
    """20,000 flows a second that fill every table, and among them a scanner of 30 ports.

    First 5,000 hosts connect to ever new addresses. Three quarters are forged sources, one SYN each.
    """
    ts, number, busy = traffic.START + np.arange(flows) / 20_000, np.arange(flows), flows // 4
    ends = {
        "source": address("10.1.0.0") + number[:busy] % 5000,
        "target": address("12.0.0.0") + number[:busy],
    }
    return in_order(
        connection(ts=ts[:busy], port=443, **ends),
        probe(Probe.SYN, Port.FILTERED, ts=ts[busy:], port=80, source=address("11.0.0.0") + number[busy:]),
        probe(Probe.SYN, Port.CLOSED, ts=np.linspace(ts[busy], ts[-1], 30), port=np.arange(30)),
    )


def speed(corpus: training.ScanCorpus, detector: ScanDetector, flows: int, folder: Path) -> None:
    model, log = folder / "scan.redan", folder / "conn.log"
    detector.save(model)
    office = in_order(
        traffic.benign_records(flows / 1e5, 600, seed=1), traffic.plain_scans(20, flows / 1e5, seed=1)
    )
    log.write_bytes(zeek_tsv(office[:1000]))
    watched(model, log)
    usual, began = per_flow_loop(corpus, len(detector.classifier.form.roots)), time.process_time()
    usual(office[:1000])
    loop = 1000 / (time.process_time() - began)
    print_row(["log", "flows", "flows a second", "times the loop", "peak MB", "alerts"], header=True)
    print_row(["per-flow pandas and predict", "1,000", f"{loop:,.0f}", 1, "", ""])
    loads = [("office, TSV", office, zeek_tsv), ("office, JSON", office, zeek_json)]
    loads += [("flood, TSV", flows, zeek_tsv), ("flood, JSON", flows, zeek_json)]
    for name, load, write in [*loads, ("flood, TSV", 3 * flows, zeek_tsv)]:
        records = flood(load) if isinstance(load, int) else load
        log.write_bytes(write(records))
        seconds, peak, sources = watched(model, log)
        rate, found = len(records) / seconds, " (the scanner)" * (sources == [address_text(SCANNER)])
        cells = (f"{len(records):,}", f"{rate:,.0f}", f"{rate / loop:,.0f}", f"{peak:.0f}")
        print_row([name, *cells, f"{len(sources)}{found}"])
    print(f"\n{detector.title}. Processor time of the whole command, start-up included.\n")


def random_walk(records: Records, failures: set[ConnState]) -> np.ndarray:
    """Threshold Random Walk's alarms on first TCP contacts with a host and port, at its usual settings."""
    alarms, seen, walks = np.zeros(len(records), bool), set(), defaultdict(int)
    columns = (records[name].tolist() for name in ("source", "target", "port", "proto", "state"))
    for at, (source, target, port, proto, state) in enumerate(zip(*columns, strict=True)):
        if proto == Proto.TCP and (source, target, port) not in seen:
            seen.add((source, target, port))
            walk = walks[source] + (1 if state in failures else -1)
            alarms[at], walks[source] = walk >= 4, 0 if walk <= -4 else walk
    return alarms


def alarms(detector: ScanDetector) -> None:
    data = data_folder()
    ctu = read_log(data / "ctu13/capture20110816.binetflow.gz")
    ctu = ctu[ctu["source"] != address("147.32.84.165")]
    logs = {
        "CTU-13": ctu[~is_unsolicited(ctu)],
        "CTU-13 with SYN-ACKs": ctu,
        "IoT-23 34-1": read_log(data / "iot23/34-1.conn.log.labeled.gz"),
        "IoT-23 mixed": read_log(data / "iot23/mixed-sample.tsv.gz"),
        "zeek-conn": read_log(data / "zeek-conn"),
    }
    plain, refusals = replace(detector, limits=None), {ConnState.S0, ConnState.REJ}
    judges = {
        "default": lambda records: detector.monitor().observe(records)["alarm"],
        "plain": lambda records: plain.monitor().observe(records)["alarm"],
        "Threshold Random Walk": lambda records: random_walk(records, refusals),
    }
    print_row(["alarmed sources", *logs, "From-Normal hosts", "simulated, a host and day"], header=True)
    print_row(["of", *(f"{len(np.unique(log['source'])):,}" for log in logs.values()), "", ""])
    normal = np.unique(ctu["source"][ctu["label"] == 0])
    for (name, judge), model in zip(judges.items(), (detector, plain, None), strict=True):
        found = [np.unique(records["source"][judge(records)]) for records in logs.values()]
        simulated = f"{training.false_alerts(model, days=7):.3f}" if model else ""
        print_row([name, *map(len, found), f"{np.isin(normal, found[0]).sum()} of {len(normal)}", simulated])


def server(detector: ScanDetector) -> None:
    """A server that the Internet scans all day: its second day, and both days as an analyst gets them."""
    first, second = sorted((data_folder() / "server-logs").glob("conn.*"))
    records = read_log(second)
    failed = np.isin(records["state"], [ConnState.S0, ConnState.REJ]) & (records["proto"] <= Proto.UDP)
    ports = Counter(source for source, _ in set(records[failed][["source", "port"]].tolist()))
    scanners = {address_text(source) for source, count in ports.items() if count >= 10}
    home = {"home": [address_text(Counter(records["target"].tolist()).most_common(1)[0][0])]}
    print_row(
        ["detector", f"of {len(scanners)} sources that fail on ten ports", "items in two days"], header=True
    )
    for name, model in (
        ("default", detector),
        ("trained on the first day", redan.scan_train(first, jobs=1).detector),
    ):
        found = {alert["source"] for alert in redan.watch(model, second).alerts}
        items = redan.watch(model, [first, second], settings=home | {"digest_hours": 6}).alerts
        print_row([name, len(found & scanners), len(items)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["speed", "alarms"])
    options = parser.parse_args()
    corpus = training.simulate()
    detector = training.fit(corpus)
    if options.only != "alarms":
        with tempfile.TemporaryDirectory() as folder:
            speed(corpus, detector, options.flows, Path(folder))
    if options.only != "speed":
        alarms(detector)
        print()
        server(detector)
