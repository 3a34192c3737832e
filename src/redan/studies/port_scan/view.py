"""The study's report."""

from typing import Any

import numpy as np

from redan.report.document import Block, Document, Facts, Heat, Lines, Section, Series, Table
from redan.scan.evaluation.audit_view import RESOLVED, curve, number, revealed_table
from redan.studies.port_scan.paper import PARTS, TITLE
from redan.studies.tables import Rows, bars, cell, closing, mean, seeds_text


def document(result: dict[str, Any]) -> Document:
    tables = result["tables"]
    passed = [mean(cells["Passed"]) or 0 for cells in tables["evasion"].values()]
    ports = {row: mean(cells["Ports of a scan"]) or 0 for row, cells in tables["ports"].items()}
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
    columns = {"Passed": "not flagged", "And resolved": "not flagged, and resolved its port"}
    facts = [("Beyond it", planned), ("Resolved", RESOLVED), ("Traffic", "Simulated.")]
    lead: list[Block] = [
        Facts([*facts, ("Seeds", seeds_text(result))]),
        bars(
            tables["evasion"], columns, "Probes", "DQN's last 50 episodes, by detector and visibility.", 100
        ),
    ]
    sections = [_section(key, tables[key], result) for key in PARTS if key in tables]
    return Document(TITLE, verdict, lead, [*sections, *closing(result)])


def _section(key: str, rows: Rows, result: dict[str, Any]) -> Section:
    title, explanation, paper = PARTS[key]
    head = list(next(iter(rows.values())))
    shown = (lambda values: f"{values[0]:,.0f}") if key == "real" else (lambda values: cell(values, 1))
    body = [[row, *(shown(cells[column]) for column in head)] for row, cells in rows.items()]
    if isinstance(paper, dict):
        head, body = [*head, "The paper"], [[*line, paper.get(line[0], "-")] for line in body]
    blocks: list[Block] = [explanation, Table(["", *head], body)]
    if paper and isinstance(paper, str):
        blocks.append(f"The paper: {paper}")
    if key in ("evasion", "learners", "weights"):
        for at in range(0, len(rows), 3 if key == "evasion" else len(rows)):
            group = list(rows)[at : at + 3] if key == "evasion" else rows
            series = [_across_seeds(row, result["curves"][row]) for row in group]
            caption = "The mean of 20 episodes, and the range over seeds."
            blocks.append(Lines(series, "Episode", "Probes passed", caption, y_scale="share"))
    elif key == "strategies":
        blocks.append(revealed_table(result["revealed"]))
    elif key == "transfer":
        shares = [[(mean(values) or 0) / 100 for values in cells.values()] for cells in rows.values()]
        blocks.append(Heat(list(rows), head, shares, "Probes passed", scale="share"))
    return Section(title, blocks)


def _across_seeds(name: str, runs: list[dict[str, Any]]) -> Series:
    values = np.array([one["curve"] for one in runs])
    middle, high, low = (part.tolist() for part in (values.mean(0), values.max(0), values.min(0)))
    return Series(name, curve(name, runs[0]).x, middle, high, low)
