"""`redan reproduce adv-bot`: the paper's experiments on the flows at hand, its figures beside ours."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from redan.core.progress import Progress
from redan.core.text import printable
from redan.studies.adv_bot.experiments import SETTINGS, Size, Trial
from redan.studies.adv_bot.flows import Corpus, find_corpora
from redan.studies.adv_bot.paper import DIFFERENCES, SECTIONS, TITLE

SEEDS = 3
QUICK = Size(flows=600, attacked=60, audited=4)


def run(folder: Path, quick: bool, seed: int, jobs: int, progress: Progress) -> dict[str, Any]:
    """Every figure of every seed, as JSON. `quick` takes one seed, few flows and only botnets."""
    size, seeds = (QUICK, [seed]) if quick else (Size(), [(seed + k) % 2**32 for k in range(SEEDS)])
    corpora, notes = find_corpora(folder, size.flows * 4, progress)
    if quick:
        corpora = [corpus for corpus in corpora if corpus.botnet] or corpora[:1]
    data = []
    for number, corpus in enumerate(corpora):
        tables: dict[str, Any] = {}
        for at, own in enumerate(seeds):
            progress("Running the experiments", number * len(seeds) + at, len(corpora) * len(seeds))
            trial = Trial(corpus, size, own, jobs)
            for table, row, column, value in trial.figures():
                cells = (
                    tables.setdefault(table, {}).setdefault(row, {}).setdefault(column, [None] * len(seeds))
                )
                cells[at] = float(value) if math.isfinite(value) else None
        data.append(_described(corpus, trial) | {"tables": tables})
    return {
        "format": 1,
        "kind": "reproduction",
        "paper": TITLE,
        "seeds": seeds,
        "size": asdict(size),
        "settings": SETTINGS,
        "differences": list(DIFFERENCES),
        "notes": notes,
        "data": data,
    }


def _described(corpus: Corpus, trial: Trial) -> dict[str, Any]:
    families = corpus.flows["family"].fill_null("benign").value_counts().sort("family")
    own = {"flows": dict(families.rows()), "flows_a_side": sum(map(len, trial.sides["attacker"]))}
    names = {"name": corpus.name, "layout": corpus.layout, "botnet": corpus.botnet}
    return names | own | {"attacked": len(trial.victims), "features": list(trial.victims.names)}


def markdown(result: dict[str, Any]) -> str:
    """The report of what `run` returned."""
    seeds = ", ".join(map(str, result["seeds"]))
    lines = [f"# {TITLE}", "", f"Seeds: {seeds}. A cell is their mean, with the range where they differ."]
    for data in result["data"]:
        counts = ", ".join(f"{_text(name)} {count:,}" for name, count in data["flows"].items())
        lines += ["", f"## {_text(data['name'])}", ""]
        lines.append(
            f"Distinct TCP flows: {counts}. Each side has {data['flows_a_side']:,}, half of them malicious. "
            f"{data['attacked']:,} are attacked and up to {result['size']['audited']} audited for each seed."
        )
        for key, section in SECTIONS.items():
            lines += ["", f"### {section.title}", "", section.explanation, "", *_table(key, data)]
    lines += ["", "## Differences from the paper", "", *(f"- {line}" for line in result["differences"])]
    return "\n".join([*lines, *(f"- {_text(note)}" for note in result["notes"])]) + "\n"


def _table(key: str, data: dict[str, Any]) -> Iterator[str]:
    section, rows = SECTIONS[key], data["tables"].get(key)
    if not rows:
        yield "No figures: the attack got too few flows past the defender's models to train a defense."
        return
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    which = data["layout"] != "argus"
    paper = {row: pair[which] for row, pair in section.paper.items() if data["botnet"] and row in rows}
    beside = [f"paper, {('CTU-13', 'CSE-CIC-IDS2018')[which]}"] if any(paper.values()) else []
    yield _line(["", *columns, *beside])
    yield _line(["---", *["--:"] * len(columns), *["---"] * len(beside)])
    for row, cells in rows.items():
        ours = (_cell(cells.get(column, []), 100 if section.shares else 1) for column in columns)
        yield _line([_text(row), *ours, *[paper.get(row, "")] * len(beside)])


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(values: list[float | None], scale: float) -> str:
    known = scale * np.array([value for value in values if value is not None])
    if not len(known):
        return "-"
    digits = 1 if scale > 1 or known.max() >= 10 or not known.any() else 3 if known.max() < 1 else 2
    mean, low, high = (f"{value:,.{digits}f}" for value in (known.mean(), known.min(), known.max()))
    partly = f" [{len(known)} of {len(values)} seeds]" if len(known) < len(values) else ""
    return (mean if low == high else f"{mean} ({low} to {high})") + partly


def _text(name: str) -> str:
    """A name from the user's files, which must not become markup."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", printable(name))
