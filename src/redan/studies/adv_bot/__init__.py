"""`redan reproduce adv-bot`: the paper's experiments on the flows at hand, its figures beside ours."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from redan.core.progress import Progress
from redan.studies.adv_bot.experiments import SETTINGS, Size, Trial
from redan.studies.adv_bot.flows import Corpus, find_corpora
from redan.studies.adv_bot.paper import DIFFERENCES, SECTIONS, TITLE
from redan.studies.tables import cell, enter, escaped, line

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
            for figure in trial.figures():
                enter(tables, figure, at, len(seeds))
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
        counts = ", ".join(f"{escaped(name)} {count:,}" for name, count in data["flows"].items())
        lines += ["", f"## {escaped(data['name'])}", ""]
        lines.append(
            f"Distinct TCP flows: {counts}. Each side has {data['flows_a_side']:,}, half of them malicious. "
            f"{data['attacked']:,} are attacked and up to {result['size']['audited']} audited for each seed."
        )
        for key, section in SECTIONS.items():
            lines += ["", f"### {section.title}", "", section.explanation, "", *_table(key, data)]
    lines += ["", "## Differences from the paper", "", *(f"- {text}" for text in result["differences"])]
    return "\n".join([*lines, *(f"- {escaped(note)}" for note in result["notes"])]) + "\n"


def _table(key: str, data: dict[str, Any]) -> Iterator[str]:
    section, rows = SECTIONS[key], data["tables"].get(key)
    if not rows:
        yield "No figures: the attack got too few flows past the defender's models to train a defense."
        return
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    which = data["layout"] != "argus"
    paper = {row: pair[which] for row, pair in section.paper.items() if data["botnet"] and row in rows}
    beside = [f"paper, {('CTU-13', 'CSE-CIC-IDS2018')[which]}"] if any(paper.values()) else []
    yield line(["", *columns, *beside])
    yield line(["---", *["--:"] * len(columns), *["---"] * len(beside)])
    for row, cells in rows.items():
        ours = (cell(cells.get(column, []), 100 if section.shares else 1) for column in columns)
        yield line([escaped(row), *ours, *[paper.get(row, "")] * len(beside)])
