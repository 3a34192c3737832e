"""The study as a document."""

from typing import Any

from redan.core.text import percent
from redan.report.document import Block, Document, Facts, Section, Table
from redan.studies.mtd.paper import SECTIONS, TITLE
from redan.studies.mtd.ranking import BUDGET, HARDENED, PLAIN
from redan.studies.tables import Rows, bars, cell, closing, mean, seeds_text


def document(result: dict[str, Any]) -> Document:
    """The report of what `run` returned. Its first screen is about the first data set."""
    first = result["data"][0]
    ranking = _ranked(first["tables"]["ranking"])
    best = next(name for name in ranking if name not in (HARDENED, PLAIN))
    verdict = (
        f"On {first['name']}, against an attacker who knows it and spends {BUDGET:g}, the best of the "
        f"paper's defenses ({best}) keeps at most {percent(mean(ranking[best]['unbroken']) or 0)} of the "
        "malware caught. Redan's hardened model is proven to keep "
        f"{percent(mean(ranking[HARDENED]['proven']) or 0)}."
    )
    facts = [
        (
            "Defenses",
            "A moving target changes the model that answers, so that an evasion may not work twice.",
        ),
        ("Ranking", SECTIONS["ranking"].explanation),
        ("Data", ", ".join(f"{d['name']} ({d['rows']['audited']:,} audited a seed)" for d in result["data"])),
        ("Seeds", seeds_text(result)),
        ("Tables", "Shares are in percent. The paper's triples are for DREBIN, SLEIPNIR and AndroZoo."),
    ]
    chart = bars(ranking, {"unbroken": "unbroken"}, "Malware caught, with no evasion found", first["name"])
    return Document(
        TITLE, verdict, [Facts(facts), chart], [*map(_data_set, result["data"]), *closing(result)]
    )


def _data_set(data: dict[str, Any]) -> Section:
    rows = data["rows"]
    about = (
        f"{data['features']:,} features, under {data['rules']}. Balanced rows: {rows['train']:,} to train, "
        f"{rows['validation']:,} to validate and {rows['test']:,} to test. Of the test rows, "
        f"{rows['synthetic']:,} serve the black-box attacker, {rows['victims']:,} are attacked as in the "
        f"paper, and {rows['audited']:,} are audited."
    )
    parts = []
    for key, part in SECTIONS.items():
        paper = [f"The paper: {part.paper}"] if part.paper else []
        parts.append(
            Section(part.title, [part.explanation, _table(key, data["tables"].get(key, {})), *paper])
        )
    return Section(data["name"], [about, *parts])


def _ranked(rows: Rows) -> Rows:
    merit = {row: [-(mean(rows[row][by]) or 0) for by in ("unbroken", "proven", "detected")] for row in rows}
    return {row: rows[row] for row in sorted(rows, key=merit.__getitem__)}


def _table(key: str, rows: Rows) -> Block:
    if not rows:
        return "No figures."
    section, columns = SECTIONS[key], list(dict.fromkeys(name for cells in rows.values() for name in cells))
    rows, scale = _ranked(rows) if key == "ranking" else rows, 100 if section.shares else 1
    if section.averaged:
        by_seed = {name: zip(*(cells[name] for cells in rows.values()), strict=True) for name in columns}
        rows = rows | {"mean": {name: [mean(list(seed)) for seed in by_seed[name]] for name in columns}}
    return Table(
        ["", *columns],
        [[row, *(cell(cells.get(name, []), scale) for name in columns)] for row, cells in rows.items()],
    )
