"""The study as a document."""

from typing import Any

from redan.core.text import percent
from redan.report.document import Block, Document, Facts, Section, Table
from redan.studies.adv_bot.paper import SECTIONS, TITLE
from redan.studies.tables import bars, cell, closing, mean, seeds_text

_FILTER = "fusion (Eq. 7)"


def document(result: dict[str, Any]) -> Document:
    """The report of what `run` returned. Its first screen is about the first data set that has a defense."""
    facts = [
        ("Attack", "Adv-Bot stretches a botnet's flows until a detector passes them."),
        ("Defense", "The paper's filter learns to spot such flows, and stands in front of the detector."),
        ("Data", "; ".join(data["name"] for data in result["data"])),
        ("Seeds", seeds_text(result)),
    ]
    lead: list[Block] = [Facts(facts)]
    verdict = "The attack got too few flows past the detectors to train the paper's defense."
    if data := next((data for data in result["data"] if "knowing" in data["tables"]), None):
        knowing = data["tables"]["knowing"]
        stopped = mean(data["tables"]["protection"][_FILTER]["all"])
        evaded, alarms = (mean(knowing[_FILTER][key]) or 0 for key in ("evaded, %", "false positives, %"))
        verdict = (
            "The detector and the paper's filter stop "
            f"{'none' if stopped is None else percent(stopped)} of the paper's attack, at "
            f"{percent(alarms, 100)} false positives. An attacker who knows the filter gets "
            f"{percent(evaded, 100)} of the flows past them ({data['name']})."
        )
        columns = {"Adv-Bot evades, %": "by Adv-Bot", "evaded, %": "by Redan's search"}
        caption = f"Up to {result['size']['audited']} flows a seed. Both attackers know the defense."
        lead.append(bars(knowing, columns, "Malicious flows evaded, by defense", caption, 100))
    sections = [_data_set(data, result["size"]["audited"]) for data in result["data"]]
    return Document(TITLE, verdict, lead, [*sections, *closing(result)])


def _data_set(data: dict[str, Any], audited: int) -> Section:
    counts = ", ".join(f"{name} {count:,}" for name, count in data["flows"].items())
    about = (
        f"Distinct TCP flows: {counts}. Each side has {data['flows_a_side']:,}, half of them malicious. "
        f"{data['attacked']:,} are attacked and up to {audited} audited for each seed."
    )
    parts = [Section(part.title, [part.explanation, _table(key, data)]) for key, part in SECTIONS.items()]
    return Section(data["name"], [about, *parts])


def _table(key: str, data: dict[str, Any]) -> Block:
    section, rows = SECTIONS[key], data["tables"].get(key)
    if not rows:
        return "No figures: the attack got too few flows past the defender's models to train a defense."
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    which, scale = data["layout"] != "argus", 100 if section.shares else 1
    paper = {row: pair[which] for row, pair in section.paper.items() if data["botnet"] and row in rows}
    beside = [f"paper, {('CTU-13', 'CSE-CIC-IDS2018')[which]}"] if any(paper.values()) else []
    return Table(
        ["", *columns, *beside],
        [
            [
                row,
                *(cell(cells.get(name, []), scale) for name in columns),
                *[paper.get(row, "")] * len(beside),
            ]
            for row, cells in rows.items()
        ],
    )
