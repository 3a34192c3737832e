"""`redan watch` on one core, on simulated traffic written as each sensor writes it.

python -m benchmarks sensors [--flows N] [--model FILE]
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from benchmarks.support.common import print_row
from benchmarks.watch import watched
from redan.data.flows import sensors
from redan.scan import traffic, training
from redan.scan.records import in_order
from tests.support.connection_logs import zeek_frame

# The TCP flags that each letter of Zeek's history shows.
FLAGS = {"S": 2, "H": 18, "A": 16, "D": 24, "F": 17, "R": 4}
# About as many other columns as nfdump and NFStream write, and as wide.
OTHER_COLUMNS = {f"other{number}": pl.lit("0-0-0") for number in range(38)}


def fields(zeek: pl.DataFrame) -> pl.DataFrame:
    """Zeek's connections under the names of `sensors.FIELDS`."""

    def flags(letters: str) -> pl.Expr:
        history = pl.col("history").fill_null("")
        seen = (history.str.contains(letter) * FLAGS[letter.upper()] for letter in letters)
        return pl.reduce(lambda one, other: one | other, list(seen))

    return zeek.select(
        *(
            "ts",
            "orig_pkts",
            "resp_pkts",
            pl.col("duration").fill_null(0),
            pl.col("proto").str.to_uppercase(),
        ),
        **{"source": "id.orig_h", "source_port": "id.orig_p", "target": "id.resp_h", "port": "id.resp_p"},
        **{"orig_bytes": "orig_ip_bytes", "resp_bytes": "resp_ip_bytes"},
        orig_flags=flags("SHADFR"),
        resp_flags=flags("shadfr"),
        uid=pl.int_range(pl.len()) + 2**50,
    ).with_columns(end=pl.col("ts") + pl.col("duration"))


def one_way(flows: pl.DataFrame) -> pl.DataFrame:
    pairs = [("source", "target"), ("source_port", "port")]
    pairs += [(f"orig_{name}", f"resp_{name}") for name in ("pkts", "bytes", "flags")]
    replies = flows.rename(dict(pairs) | {other: one for one, other in pairs}).select(flows.columns)
    both = pl.concat([flows, replies]).filter(pl.col("orig_pkts") > 0).sort("uid")
    return both.with_columns(resp_pkts=0, resp_bytes=0)


def written(flows: pl.DataFrame, sensor: sensors.SensorFormat, **changes: pl.Expr) -> pl.DataFrame:
    flows = flows.with_columns(**changes)
    return flows.select(**{name: field for field, name in sensor.columns.items() if field in flows})


def logs(flows: pl.DataFrame) -> Iterator[tuple[str, int, str]]:
    """Each log's name, its number of flow records, and its text."""

    def clock(name: str, pattern: str) -> pl.Expr:
        return pl.from_epoch((pl.col(name) * 1e6).cast(pl.Int64), "us").dt.strftime(pattern)

    frames = {
        f"{side}_bytes": pl.col(f"{side}_bytes") + 14 * pl.col(f"{side}_pkts") for side in sensors.SIDES
    }
    digits = {bits: f"{bits:02x}" for bits in range(256)}
    eve = written(
        flows,
        sensors.SURICATA,
        **frames,
        **{name: clock(name, "%FT%T%.6f+0000") for name in ("ts", "end")},
        **{name: pl.col(name).replace_strict(digits) for name in ("orig_flags", "resp_flags")},
    ).with_columns(state=pl.lit("closed"), reason=pl.lit("timeout"), alerted=False, syn=True, ack=True)

    def nested(name: str, *more: str) -> pl.Expr:
        return pl.struct(pl.selectors.starts_with(f"{name}.").name.replace(r"^\w+\.", ""), *more).alias(name)

    eve = eve.select(
        pl.col("flow.end").alias("timestamp"),
        pl.lit("flow").alias("event_type"),
        *("flow_id", "src_ip", "src_port", "dest_ip", "dest_port", "proto"),
        nested("flow", "state", "reason", "alerted"),
        nested("tcp", "syn", "ack", "state"),
    )
    yield "Suricata", len(eve), eve.write_ndjson()
    records = one_way(flows)
    letters = {bits: sensors.letters_of_bits(bits).ljust(8, ".") for bits in range(256)}
    netflow = written(
        records,
        sensors.NFDUMP,
        ts=clock("ts", "%F %T"),
        orig_flags=pl.col("orig_flags").replace_strict(letters),
    )
    yield "nfdump", len(records), netflow.with_columns(**OTHER_COLUMNS).write_csv()
    vpc = written(records, sensors.VPC, **{name: pl.col(name).cast(pl.Int64) for name in ("ts", "end")})
    vpc = vpc.drop("tcp-flags").with_columns(
        interface=pl.lit("eni-0123456789abcdef0"), action=pl.lit("ACCEPT")
    )
    yield "VPC", len(records), vpc.write_csv(separator=" ")
    milliseconds = {name: (pl.col(name) * 1000).cast(pl.Int64) for name in ("ts", "duration")}
    counts = {
        f"{side}_{flag}": pl.col(f"{side}_flags") // 2**bit % 2
        for side in sensors.SIDES
        for bit, flag in enumerate(sensors.FLAGS)
    }
    nfstream = written(flows, sensors.NFSTREAM, **frames, **milliseconds, **counts)
    yield "NFStream", len(flows), nfstream.with_columns(**OTHER_COLUMNS).write_csv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flows", type=int, default=1_000_000)
    parser.add_argument("--model", type=Path, help="a scan detector; by default one is trained")
    options = parser.parse_args()
    hours = options.flows / 1e5
    office = in_order(traffic.benign_records(hours, 600, seed=1), traffic.plain_scans(20, hours, seed=1))
    with tempfile.TemporaryDirectory() as folder:
        model, log = options.model or Path(folder, "scan.redan"), Path(folder, "flows")
        if not options.model:
            training.fit(training.simulate()).save(model)
        flows = fields(zeek_frame(office))
        log.write_text(next(logs(flows[:1000]))[2])
        watched(model, log)
        print_row(["log", "records", "records a second", "peak MB", "sources with an alert"], header=True)
        for name, count, text in logs(flows):
            log.write_text(text)
            seconds, peak, sources = watched(model, log)
            print_row([name, f"{count:,}", f"{count / seconds:,.0f}", f"{peak:.0f}", len(set(sources))])
    print("\nProcessor time of the whole command, start-up included.")
