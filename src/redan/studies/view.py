"""The parts of a report that the studies share: tables and charts of figures, summarised over the seeds."""

from collections.abc import Sequence

import numpy as np

from redan.report.document import Bars, Block, Bullets, Command, Document, Section, TextTable
from redan.studies.harness import PaperTable, Rows, StudyResult

_QUICK = (
    "This is a quick run, with one seed and few rows. It shows that the study runs, and its figures say "
    "nothing about the paper. For those, leave out --quick."
)


def seed_mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def table_blocks(table: PaperTable, rows: Rows, paper_heading: str = "", empty: str = "") -> list[Block]:
    """A table with its explanation and the paper's finding, or the text `empty` if it has no rows.

    The paper's own figures, `table.reported[paper_heading]`, are added as a column under that heading.
    """
    finding = [f"The paper: {table.finding}"] if table.finding else []
    if not rows:
        return [table.explanation, empty or "No figures.", *finding]
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    if table.averaged:
        by_seed = {name: zip(*(cells[name] for cells in rows.values()), strict=True) for name in columns}
        rows = rows | {"mean": {name: list(map(seed_mean, by_seed[name])) for name in columns}}
    body = [
        [row, *(_cell(cells.get(name, []), table.unit) for name in columns)] for row, cells in rows.items()
    ]
    reported = table.reported.get(paper_heading, {})
    if reported.keys() & rows.keys():
        columns.append(paper_heading)
        body = [[*line, reported.get(line[0], "-")] for line in body]
    return [table.explanation, TextTable(["", *columns], body), *finding]


def _cell(values: list[float | None], unit: str) -> str:
    """The mean over the seeds, with their range where they differ."""
    known = np.array([value for value in values if value is not None]) * (100 if unit == "share" else 1)
    if not len(known):
        return "-"
    if unit == "count":
        digits = 0
    elif unit == "share" or known.max() >= 10 or not known.any():
        digits = 1
    else:
        digits = 3 if known.max() < 1 else 2
    mean, low, high = (f"{value:,.{digits}f}" for value in (known.mean(), known.min(), known.max()))
    text = mean if low == high else f"{mean} ({low} to {high})"
    return text if len(known) == len(values) else f"{text} [{len(known)} of {len(values)} seeds]"


def share_bars(rows: Rows, legend: dict[str, str], title: str, caption: str, whole: float = 1) -> Bars:
    """The mean of each column that `legend` names. `whole` is 100 where the columns hold percentages."""
    series = []
    for column, name in legend.items():
        means = [seed_mean(cells.get(column, [])) for cells in rows.values()]
        series.append((name, [None if mean is None else mean / whole for mean in means]))
    return Bars(list(rows), series, title, caption, "share")


def seeds_fact(result: StudyResult) -> tuple[str, str]:
    text = ", ".join(map(str, result["seeds"]))
    if len(result["seeds"]) > 1:
        text += ". A cell is their mean, with the range where they differ."
    return "Seeds", text


def study_document(
    result: StudyResult, verdict: str, lead: Sequence[Block], sections: Sequence[Section]
) -> Document:
    """A study's own sections, then how it differs from its paper, and the command that ran it."""
    closing = [Section("Differences from the paper", [Bullets([*result["differences"], *result["notes"]])])]
    if command := result.get("command", []):
        closing.append(Section("How to repeat this run", [Command(command)]))
    warnings = [_QUICK] if "--quick" in command else []
    return Document(result["paper"], verdict, lead, [*sections, *closing], warnings=warnings)
