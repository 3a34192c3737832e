"""Which column holds the labels, and which others would give them away."""

import re
from collections.abc import Iterable

import polars as pl

from redan.core.errors import InputError, listing, suggestion
from redan.data import roles
from redan.data.cells import MISSING, to_text
from redan.data.labels import Labels, classify, fold, is_plain
from redan.data.sheet import Sheet


def find_label(
    sheet: Sheet, labels: Labels, needed: bool, y: pl.Series | None, from_file: bool
) -> tuple[Sheet, str | None, list[str]]:
    """The label column, if there is a plain one and `y` is not given, and all the columns that hold labels.

    In the sheet that is returned, all of them are in the frame.
    """
    chosen = _named_column(labels.column, sheet.columns) if labels.column else None
    if labels.column and chosen is None and needed:
        hint = suggestion(labels.column, sheet.columns) or f" {_candidates(sheet, [])}"
        raise InputError(f"{sheet.source} has no column {labels.column!r} for --label.{hint}")
    suspects = filter(roles.names_label, sheet.block_names) if sheet.named and not sheet.open_ended else ()
    sheet = sheet.spill([*suspects, *filter(None, [chosen])])
    found, aside = label_columns(sheet.frame)
    if not sheet.named and not found:
        aside = [column.name for column in sheet.frame if column.dtype == pl.String and is_plain(column)]
        found = aside
    if y is None and chosen is None:
        found = _agreeing(sheet, found, labels) if len(found) > 1 else found
        chosen = found[0] if len(found) == 1 else None
        if chosen is None and needed:
            problem = "more than one label column" if found else "no plain label column"
            remedy = "Name it with --label COLUMN" if from_file else "Give y, or name it with label="
            raise InputError(f"{sheet.source} has {problem}. {remedy}. {_candidates(sheet, aside)}")
    truth = sheet.frame[chosen] if y is None and chosen else y
    aside = [name for name in aside if truth is None or not _is_mere_flag(sheet.frame[name], truth)]
    return sheet, chosen if y is None else None, list(dict.fromkeys([*filter(None, [chosen]), *aside]))


def _is_mere_flag(column: pl.Series, truth: pl.Series) -> bool:
    """A numeric column called `y` or `target` is a feature where it does not follow from the labels."""
    if roles.key(column.name) not in roles.MAYBE_LABELS or _has_words(column):
        return False
    pairs = pl.DataFrame({"column": column, "truth": truth}).n_unique()
    return pairs > truth.n_unique() or column.n_unique() == 1 < pairs


def _agreeing(sheet: Sheet, found: list[str], labels: Labels) -> list[str]:
    """One of several label columns if all that can be read say the same; otherwise all of them."""
    readings = {}
    for name in found:
        try:
            readings[name] = classify(sheet.frame[name], labels, sheet.source)[0].tobytes()
        except InputError:
            continue
    return list(readings)[:1] if len(set(readings.values())) == 1 else found


def _candidates(sheet: Sheet, named: list[str]) -> str:
    few = [column.name for column in sheet.frame if column.n_unique() <= 20]
    ends = [*sheet.columns[-1:], *sheet.columns[:1]]
    return f"Candidates: {listing(dict.fromkeys([*named, *reversed(few), *ends]))}."


def _named_column(name: str, columns: Iterable[str]) -> str | None:
    """The column that the user means, padding and case aside."""
    columns = list(columns)
    close = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    return name if name in columns else close[0] if len(close) == 1 else None


def label_columns(frame: pl.DataFrame) -> tuple[list[str], list[str]]:
    """The columns that could be the label, and every column that holds a label of any sort."""
    keyed = [(roles.key(re.sub(r"\.\d+$", "", column.name)), column) for column in frame]
    sure = [column.name for key, column in keyed if key in roles.LABELS]
    likely = [column.name for key, column in keyed if key in roles.MAYBE_LABELS and is_plain(column)]
    second = [
        column.name
        for key, column in keyed
        if key in roles.SECOND_LABELS or (key in roles.MAYBE_SECOND_LABELS and _has_words(column))
    ]
    return sure or likely, list(dict.fromkeys([*sure, *likely, *second]))


def _has_words(column: pl.Series) -> bool:
    values = (fold(text) for text in to_text(column.head(1000).unique()).drop_nulls())
    return any(value not in MISSING and value[:1].isalpha() and value != "inf" for value in values)
