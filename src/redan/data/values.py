"""Single cells in plain Python: text as a number, and a cell as one of a model's text values.

Tables and the service both match cells through this module, so that a row gets one verdict everywhere.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

# The cells that `pandas.read_csv` takes for missing, in any column. Case and padding count.
PANDAS_NA = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null", "None"}
    | {"NaN", "-NaN", "nan", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)
# A text column's value "" is its missing cell. Where a frame has several kinds of empty cell in one
# column, which a model may tell apart, the others get these values.
EMPTY_STRING, NONE, NAN, NA = '""', "<None>", "<NaN>", "<NA>"
# What stands for a missing cell among numbers, once trimmed and in lower case.
MISSING = tuple(
    sorted({word.lower() for word in (*PANDAS_NA, NONE)} | {"?", "-", "\\n", "(empty)"}),
)
BOOLEANS = {"true": 1.0, "false": 0.0}
_EMPTY_CELLS = PANDAS_NA | {EMPTY_STRING, NONE, NAN}


def number_from_text(text: str) -> float | None:
    """The number that a table reads from this cell: NaN if it is missing, and None if it is no number."""
    word = text.strip().replace("\N{MINUS SIGN}", "-").lower()
    if word in MISSING:
        return math.nan
    if word in BOOLEANS:
        return BOOLEANS[word]
    # Python also takes 1_000 and the digits of other scripts, which no file reader does.
    if "_" in word or not word.isascii():
        return None
    try:
        return float(word)
    except ValueError:
        return None


def value_key(text: str) -> str | float:
    """A value without its padding, or the number that it spells. Case counts: Zeek's `S` is not its `s`."""
    number = number_from_text(text)
    return number if number is not None and math.isfinite(number) else text.strip()


class Vocabulary:
    """The values that a model knows for one text column.

    A user's model gets text exactly as it is written, as it does in production. Redan's own models
    (`own_model`) also overlook padding, the spelling of a number, and the spelling of a missing cell.
    """

    def __init__(self, values: Iterable[str], *, own_model: bool = False) -> None:
        self.values = frozenset(values)
        self._own_model = own_model
        keys = Counter(map(value_key, self.values))
        self._by_key = {value_key(value): value for value in self.values if keys[value_key(value)] == 1}
        # Whether two values, such as `1` and `01`, differ only in their spelling.
        self.has_twins = len(keys) < len(self.values)
        self._missing = "" if "" in self.values else None
        if own_model and self._missing is None:
            # Release 0.2.0 trained on a file's `NA` as a value like any other.
            spellings = self.values & _EMPTY_CELLS
            self._missing = min(spellings) if len(spellings) == 1 else None

    def match(self, cell: str | float | None) -> str | None:
        """The model's value for a cell, or None if the model never saw it. None and NaN are missing cells."""
        if cell is None or cell != cell:
            return self._missing
        if not isinstance(cell, str):
            return self._by_key.get(float(cell))
        if cell == "" and EMPTY_STRING in self.values:
            return EMPTY_STRING
        if cell in self.values:
            return cell
        if not self._own_model:
            return None
        trimmed = cell.strip()
        if trimmed in self.values:
            return trimmed
        return self._by_key.get(value_key(cell), self._missing if trimmed in _EMPTY_CELLS else None)


def empty_cell_value(cell: object) -> str | None:
    """The value that sets one kind of empty cell apart from the others. None for a cell that is not empty."""
    if isinstance(cell, str):
        return None if cell else EMPTY_STRING
    if cell is None:
        return NONE
    if type(cell).__name__ in ("NAType", "NaTType"):
        return NA
    return NAN if cell != cell else None


def cells_by_value(
    values: Iterable[str], originals: Mapping[str, object], categories: Iterable[object] = ()
) -> dict[str, object]:
    """The cell to hand to a model for each value of a text column, in order of value.

    `values` and `originals` are the column's entries in `Table.categories` and `Table.originals`. Of the
    model's `categories`, those that no row has are added, since an attacker can use them.
    """
    cells: dict[str, object] = {value: originals.get(value, value or math.nan) for value in values}
    categories = list(categories)
    missing = [category for category in categories if empty_cell_value(category) in (NONE, NAN, NA)]
    if len(missing) == 1 and "" in cells and "" not in originals:
        # A file does not say whether its owner loads a missing cell as None or as NaN. The model does.
        cells[""] = missing[0]
    present = {empty_cell_value(cell) or cell for cell in cells.values()}
    for category in categories:
        empty = empty_cell_value(category)
        if (empty or category) in present:
            continue
        present.add(empty or category)
        if empty in (NONE, NAN, NA) and "" not in cells:
            cells[""] = category
        else:
            value = empty or str(category)
            cells[f"<{category!r}>" if value in cells else value] = category
    return dict(sorted(cells.items()))
