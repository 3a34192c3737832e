"""The relations that `redan rules` finds in public tables, and how they hold on rows that it never saw."""

import argparse
import re
import time
import tomllib
from collections.abc import Iterator

import numpy as np
import polars as pl

import redan
from benchmarks.support.common import data_folder, print_row
from redan.data import Table, read_table, table_from
from redan.rules.check import check_rules
from redan.rules.choose import choose
from redan.rules.edits import broken
from redan.rules.formulas import contradictions
from redan.rules.resolve import resolve

# The totals, means, rates and copies among CICFlowMeter's columns.
CIC_DERIVED = (
    *("Flow Bytes/s", "Flow Packets/s", "Fwd Packets/s", "Bwd Packets/s", "Fwd Header Length.1"),
    *("Fwd Packet Length Mean", "Bwd Packet Length Mean", "Avg Fwd Segment Size", "Avg Bwd Segment Size"),
    *("Flow IAT Mean", "Fwd IAT Mean", "Bwd IAT Mean", "Packet Length Variance", "Max Packet Length"),
    *("Subflow Fwd Packets", "Subflow Fwd Bytes", "Subflow Bwd Packets", "Subflow Bwd Bytes"),
)


def halves(frame: pl.DataFrame) -> tuple[Table, Table]:
    frame = frame.unique(maintain_order=True).sample(fraction=1, shuffle=True, seed=0)
    return table_from(frame[::2]), table_from(frame[1::2])


def derived_in(folder: str) -> set[str]:
    return set(tomllib.loads((data_folder() / folder / "rules.toml").read_text())["derived"])


def cases() -> Iterator[tuple[str, Table, Table, set[str]]]:
    """Each table's name, the rows to draft from, the rows to test on, and the columns known to be derived."""
    data = data_folder()
    first, later = (read_table([data / f"kronodroid/{year}.csv.gz"]) for year in (2019, 2020))
    yield "KronoDroid, 2019 then 2020", first, later, derived_in("kronodroid")

    flows = pl.read_csv(data / "ctu13/capture20110816.binetflow.gz", infer_schema_length=0)
    flows = flows.filter(Proto="tcp").select(
        pl.col("Dur", "TotPkts", "TotBytes", "SrcBytes").cast(pl.Float64)
    )
    flows = flows.filter(pl.col("Dur") > 0).with_columns(
        DstBytes=pl.col("TotBytes") - pl.col("SrcBytes"),
        BytesPerSec=pl.col("TotBytes") / pl.col("Dur"),
        PktsPerSec=pl.col("TotPkts") / pl.col("Dur"),
        BytesPerPkt=pl.col("TotBytes") / pl.col("TotPkts"),
    )
    yield "CTU-13", *halves(flows), derived_in("ctu13")

    flows = pl.read_csv(data / "cicids2017/cicids2017_sample.first2800.csv.gz", infer_schema_length=None)
    flows = flows.select(pl.selectors.numeric()).cast(pl.Float64).rename(str.strip)
    renamed = {name: f"c{number}" for number, name in enumerate(flows.columns)}
    yield "CICIDS2017, renamed", *halves(flows.rename(renamed)), {renamed[name] for name in CIC_DERIVED}

    rng = np.random.default_rng(0)
    X = np.ceil(rng.lognormal(3, 1, (20_000, 480)) * rng.lognormal(0, 0.5, (20_000, 1)))
    X = np.c_[X, X[:, :10] + X[:, 200:210], X[:, 20:30] / X[:, 300:310]]
    yield "synthetic", table_from(X[::2]), table_from(X[1::2]), {f"f{k}" for k in range(480, 500)}


def main() -> bool:
    argparse.ArgumentParser(description=__doc__).parse_args()
    head = ("table", "columns", "known formulas found", "in force", "worse than stated", "lines", "CPU s")
    print_row(head, header=True)
    failed = False
    for name, table, unseen, known in cases():
        started = time.process_time()
        text = redan.draft_rules(table, preset="none")
        seconds = time.process_time() - started
        rules, source = choose(tomllib.loads(text), unseen)
        threat = check_rules(rules, resolve(rules, unseen, source), unseen, np.arange(len(unseen.names)))
        wrong = contradictions(threat, dict(threat.derived), unseen.X)
        failing = {unseen.names[column]: rows.mean() for column, rows in wrong.items()}
        texts = (constraint.text for constraint in threat.constraints)
        failing |= dict(zip(texts, broken(threat, unseen.X).mean(axis=0), strict=True))
        stated = dict(re.findall(r'(?ms)^ *"([^"]+)"(?: = |,  #).*?holds on ([\d.]+)%', text))
        worse = sum(1 - failing[key] < float(share) / 100 for key, share in stated.items())
        found = f"{len(known & set(rules.derived))} of {len(known)}"
        print_row(
            (name, len(table.names), found, len(stated), worse, len(text.splitlines()), f"{seconds:.1f}")
        )
        failed |= bool(worse or known - set(rules.derived))
    return failed
