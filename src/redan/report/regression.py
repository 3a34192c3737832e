"""The families and rows that got worse since an earlier audit, as blocks of a report."""

from redan.core.text import percent, plural
from redan.report.document import Block, TextTable
from redan.report.records import Worse

_MOST_SHOWN_ROWS = 20


def worse_blocks(worse: Worse) -> list[Block]:
    """A table of families, if any lost rows, and one of rows."""
    if not worse["row_count"]:
        return ["No row got worse."]
    blocks: list[Block] = []
    if worse["families"]:
        cells = [
            [
                family["name"],
                f"{family['malicious']:,}",
                *(
                    " to ".join(percent(count, family["malicious"]) for count in counts)
                    for counts in (family["detected"], family["kept"])
                ),
            ]
            for family in worse["families"]
        ]
        blocks.append(TextTable(["family that got worse", "rows", "detected", "still caught"], cells))
    shown = worse["rows"][:_MOST_SHOWN_ROWS]
    caption = f"{plural(worse['row_count'], 'row')} got worse."
    if len(shown) < worse["row_count"]:
        caption += f" These are the first {len(shown)}, and result.json lists {len(worse['rows'])}."
    cells = [[str(row["row"]), row["before"], row["after"]] for row in shown]
    return [*blocks, TextTable(["row that got worse", "before", "after"], cells, caption)]
