"""`redan reproduce mtd`: the paper's experiments on the tables at hand, its figures beside ours."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from redan.core.progress import Progress
from redan.studies.mtd.apps import find_corpora
from redan.studies.mtd.arena import Arena, Figure, Size
from redan.studies.mtd.paper import DIFFERENCES, SECTIONS, TITLE
from redan.studies.mtd.queries import feature_figures, query_figures
from redan.studies.mtd.ranking import ranking_figures
from redan.studies.mtd.transfers import Transfers, metrics
from redan.studies.tables import cell, enter, escaped, line

SEEDS = 3
QUICK = Size(rows=1000, attacked=30, audited=40, synthetic=(10,), training=(25,), effort=0.05)
# A row of each table for every defense, and each seed's figure in its cells.
Rows = dict[str, dict[str, list[float | None]]]


def run(folder: Path, quick: bool, seed: int, jobs: int, progress: Progress) -> dict[str, Any]:
    """Every figure of every seed, as JSON. `quick` takes one seed and few rows."""
    size, seeds = (QUICK, [seed]) if quick else (Size(), [(seed + k) % 2**32 for k in range(SEEDS)])
    corpora, notes = find_corpora(folder)
    data = []
    for corpus in corpora:
        tables: dict[str, Rows] = {}
        for at, own in enumerate(seeds):
            arena = Arena(corpus, size, own, jobs)
            # A library's sums depend on its number of threads, and one seed must give one result.
            with threadpool_limits(1):
                for figure in _figures(arena):
                    progress(f"Experiments on {corpus.name}", at, len(seeds))
                    enter(tables, figure, at, len(seeds))
        counts = {part: len(rows) for part, rows in vars(arena.parts).items()}
        counts |= {"victims": arena.victims.shape[0], "audited": min(size.audited, counts["test"] // 2)}
        about = {"name": corpus.name, "features": len(corpus.table.names), "rules": corpus.threat.source}
        data.append(about | {"rows": counts, "tables": tables})
    return {
        "format": 1,
        "kind": "reproduction",
        "paper": TITLE,
        "seeds": seeds,
        "size": asdict(size),
        "differences": list(DIFFERENCES),
        "notes": notes,
        "data": data,
    }


def _figures(arena: Arena) -> Iterator[Figure]:
    transfers, test = Transfers(arena), arena.parts.test
    for name, target in arena.defenses.items():
        for metric, value in metrics(target, arena.X[test], arena.y[test] == 1, arena.seed).items():
            yield "clean", name, metric, value
        yield from transfers.figures(name, target)
        yield from query_figures(arena, name, target)
    yield from feature_figures(arena)
    yield from ranking_figures(arena)


def markdown(result: dict[str, Any]) -> str:
    """The report of what `run` returned."""
    seeds = ", ".join(map(str, result["seeds"]))
    lines = [f"# {TITLE}", "", f"Seeds: {seeds}. A cell is their mean, with the range where they differ."]
    lines.append("Shares are in percent. The paper's triples are for DREBIN, SLEIPNIR and AndroZoo.")
    for data in result["data"]:
        rows = data["rows"]
        lines += ["", f"## {data['name']}", ""]
        lines.append(
            f"{data['features']:,} features, under {escaped(data['rules'])}. Balanced rows: "
            f"{rows['train']:,} to train, {rows['validation']:,} to validate and {rows['test']:,} to test. "
            "Of the test rows, "
            f"{rows['synthetic']:,} serve the black-box attacker, {rows['victims']:,} are attacked as in the "
            f"paper, and {rows['audited']:,} are audited."
        )
        for key, section in SECTIONS.items():
            lines += ["", f"### {section.title}", "", section.explanation, ""]
            lines += _table(key, data["tables"].get(key, {}))
            lines += ["", f"The paper: {section.paper}"] if section.paper else []
    lines += ["", "## Differences from the paper", "", *(f"- {text}" for text in result["differences"])]
    return "\n".join([*lines, *(f"- {escaped(note)}" for note in result["notes"])]) + "\n"


def _table(key: str, rows: Rows) -> Iterator[str]:
    if not rows:
        yield "No figures."
        return
    section, columns = SECTIONS[key], list(dict.fromkeys(name for cells in rows.values() for name in cells))
    if key == "ranking":
        order = ("unbroken", "proven", "detected")
        merit = {row: [-np.array(rows[row][by]).mean() for by in order] for row in rows}
        rows = {row: rows[row] for row in sorted(rows, key=merit.__getitem__)}
    if section.averaged:
        rows = rows | {"mean": {name: _means([cells[name] for cells in rows.values()]) for name in columns}}
    yield line(["", *columns])
    yield line(["---", *["--:"] * len(columns)])
    for row, cells in rows.items():
        yield line([row, *(cell(cells.get(name, []), 100 if section.shares else 1) for name in columns)])


def _means(rows: list[list[float | None]]) -> list[float | None]:
    """For each seed, the mean of the rows that have a figure."""
    known = ([value for value in seed if value is not None] for seed in zip(*rows, strict=True))
    return [float(np.mean(values)) if values else None for values in known]
