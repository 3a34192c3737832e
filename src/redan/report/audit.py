"""An audit as a document."""

from redan.report.document import Document, Facts, Lines, Series
from redan.report.terminal import Record, answers, assumptions, audit_lines

lines = audit_lines


def document(record: Record) -> Document:
    x, proven, unbroken = (
        [point[key] for point in record["curve"]] for key in ("budget", "proven", "unbroken")
    )
    curve = Lines(
        [Series("proven", x, proven, unbroken, tone="good")],
        "cost",
        "still caught",
        y_scale="share",
        style="steps",
    )
    found = answers(record)
    return Document(
        f"Audit of {record['model']['description']}",
        found[0][1],
        [Facts([*found, *assumptions(record)]), curve],
    )
