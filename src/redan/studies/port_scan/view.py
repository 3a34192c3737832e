"""The report of the study port-scan, of the paper "Adversarial RL for Port-Scan Evasion"."""

from collections.abc import Iterator

import numpy as np

from redan.report.document import Block, Document, Facts, Heat, Lines, Section, Series
from redan.scan.evaluation.audit_view import RESOLVED, curve, number, revealed_table
from redan.scan.scanners.visibility import VISIBILITIES
from redan.studies.port_scan.experiments import PAPER, LearningCurve, PortScanResult
from redan.studies.view import seed_mean, seeds_fact, share_bars, study_document, table_blocks


def document(result: PortScanResult) -> Document:
    tables = result["tables"]
    passed = [seed_mean(cells["Passed"]) or 0 for cells in tables["evasion"].values()]
    ports = {row: seed_mean(cells["Ports of a scan"]) or 0 for row, cells in tables["ports"].items()}
    learned = [ports[row] for row in tables["evasion"]]
    verdict = (
        f"Learning scanners get {min(passed):.0f} to {max(passed):.0f}% of their probes past the detectors "
        f"(the paper: 62 to 98%), and map {number(min(learned))} to {number(max(learned))} of "
        f"{result['size']['ports']:,} ports before the first alarm."
    )
    planned = (
        f"A planner maps {number(ports['XGBoost, planner'])} ports against XGBoost, and "
        f"{number(ports['Hardened XGBoost, planner'])} once that detector is hardened."
    )
    facts = [("Beyond it", planned), ("Resolved", RESOLVED), ("Traffic", "Simulated."), seeds_fact(result)]
    legend = {"Passed": "not flagged", "And resolved": "not flagged, and resolved its port"}
    caption = "DQN's last 50 episodes, by detector and visibility."
    chart = share_bars(tables["evasion"], legend, "Probes", caption, whole=100)
    sections = [
        Section(table.title, [*table_blocks(table, tables[key], "The paper"), *_below_table(key, result)])
        for key, table in PAPER.tables.items()
        if key in tables
    ]
    return study_document(result, verdict, [Facts(facts), chart], sections)


def _below_table(key: str, result: PortScanResult) -> Iterator[Block]:
    rows = result["tables"][key]
    if key in ("evasion", "learners", "weights"):
        series = [_mean_curve(row, result["curves"][row]) for row in rows]
        caption = "The mean of 20 episodes, and the range over seeds."
        # The evasion table gets one chart for each detector.
        per_chart = len(VISIBILITIES) if key == "evasion" else len(series)
        for start in range(0, len(series), per_chart):
            yield Lines(
                series[start : start + per_chart], "Episode", "Probes passed", caption, y_scale="share"
            )
    elif key == "strategies":
        yield revealed_table(result["revealed"])
    elif key == "transfer":
        targets = list(next(iter(rows.values())))
        shares = [[(seed_mean(cells[target]) or 0) / 100 for target in targets] for cells in rows.values()]
        yield Heat(list(rows), targets, shares, "Probes passed", scale="share")


def _mean_curve(name: str, curves: list[LearningCurve]) -> Series:
    values = np.array([each["curve"] for each in curves])
    episodes = curve(name, curves[0]["window"], curves[0]["curve"]).x
    return Series(
        name, episodes, values.mean(0).tolist(), high=values.max(0).tolist(), low=values.min(0).tolist()
    )
