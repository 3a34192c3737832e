"""Which column holds the labels, and which others would give them away."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.errors import InputError, listing, suggestion
from redan.data import roles
from redan.data.cells import MISSING, to_text
from redan.data.flows.layouts import Layout
from redan.data.labels import REASONS, Labels, classify, fold, is_plain
from redan.data.raw_table import RawTable

# The distinct values of a label column that `label_sample` keeps.
MOST_LABELS = 100_000


def with_labels_loose(sheet: RawTable, labels: Labels) -> RawTable:
    """The sheet with every column that may hold labels in its frame."""
    suspects = filter(roles.names_label, sheet.block_names) if sheet.named and not sheet.open_ended else ()
    named = (_named_column(name, sheet.columns) for name in (labels.column, labels.family) if name)
    return sheet.spill([*suspects, *filter(None, named)])


def label_sample(sheets: Iterable[RawTable], labels: Labels) -> RawTable:
    """A sheet whose frame tells of the labels all that the whole input's would. Only the frame counts.

    It has the first rows, each value of every column that could be the label, and each pair of such values.
    """
    sample = None
    for sheet in (with_labels_loose(sheet, labels) for sheet in sheets):
        frame = sheet.frame if sample is None else pl.concat([sample.frame, sheet.frame])
        chosen = labels.column and _named_column(labels.column, sheet.columns)
        named = [c for c in frame if c.name == chosen or _key(c) in roles.LABELS | roles.MAYBE_LABELS]
        rest = () if sheet.named else frame.drop(c.name for c in named)
        texts = [c for c in rest if c.dtype == pl.String]
        pairs = combinations(named + [c for c in texts if c.n_unique() <= roles.MOST_VALUES], 2)
        kept = np.arange(frame.height) < roles.HEAD
        for column in (*named, *texts, *(pl.DataFrame(list(pair)).to_struct() for pair in pairs)):
            kept[column.is_first_distinct().arg_true().head(MOST_LABELS).to_numpy()] = True
        sample = replace(sheet, frame=frame.filter(kept))
    assert sample is not None
    return sample


def family_column(sheet: RawTable, labels: Labels) -> str | None:
    """The column that --family names."""
    chosen = labels.family and _named_column(labels.family, sheet.columns)
    if labels.family and not chosen:
        hint = suggestion(labels.family, sheet.columns) or f" {_candidates(sheet, [])}"
        raise InputError(f"{sheet.source} has no column {labels.family!r} for --family.{hint}")
    return chosen or None


def find_label(
    sheet: RawTable, labels: Labels, needed: bool, y: pl.Series | None, from_file: bool
) -> tuple[str | None, list[str]]:
    """The label column, if there is a plain one and `y` is not given, and all the columns that hold labels.

    The sheet is one from `with_labels_loose`.
    """
    chosen = _named_column(labels.column, sheet.columns) if labels.column else None
    if labels.column and chosen is None and needed:
        hint = suggestion(labels.column, sheet.columns) or f" {_candidates(sheet, [])}"
        raise InputError(f"{sheet.source} has no column {labels.column!r} for --label.{hint}")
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
    return chosen if y is None else None, list(dict.fromkeys([*filter(None, [chosen]), *aside]))


class Labelling:
    """The meaning of each label. `written` has every value that the input's label column has."""

    def __init__(
        self, written: pl.Series | None, labels: Labels, source: str, layout: Layout | None, needed: bool
    ) -> None:
        self.written, self.notes = written, list[str]()
        self.y: NDArray[np.int8] | None = None
        if written is None:
            return
        family = layout.family if layout else str
        try:
            y, note = classify(written, labels, source, family=family, attack_names=layout is not None)
        except InputError:
            if needed:
                raise
            return
        if needed and not (y >= 0).any():
            raise InputError(
                f"{source} has no malicious or benign row. {note} Choose with --malicious and --benign."
            )
        if needed or (y >= 0).all():
            self.y, self.notes = y, [note]

    def applied(self, sheet: RawTable, sampled: bool) -> tuple[RawTable, NDArray[np.int8] | None]:
        """The labelled rows and their classes. Unless `sampled`, `written` is the sheet's own column."""
        if self.written is None or (y := self.y) is None:
            return sheet, None
        if sampled:
            known = to_text(self.written)
            first = known.is_first_distinct()
            codes = to_text(sheet.frame[known.name]).replace_strict(
                known.filter(first), pl.Series(y).filter(first), default=None, return_dtype=pl.Int8
            )
            if codes.has_nulls():
                raise InputError(
                    f"{sheet.source} has over {MOST_LABELS:,} different labels in {known.name!r}. "
                    "Name the true label column with --label."
                )
            y = codes.to_numpy()
        if (keep := y >= 0).all():
            return sheet, y
        left_out = Counter({reason: int((y == code).sum()) for code, reason in REASONS.items()})
        return replace(sheet.filter(keep), skipped=dict(Counter(sheet.skipped) + left_out)), y[keep]


def _is_mere_flag(column: pl.Series, truth: pl.Series) -> bool:
    """A numeric column called `y` or `target` is a feature where it does not follow from the labels."""
    if roles.key(column.name) not in roles.MAYBE_LABELS or _has_words(column):
        return False
    pairs = pl.DataFrame({"column": column, "truth": truth}).n_unique()
    return pairs > truth.n_unique() or column.n_unique() == 1 < pairs


def _agreeing(sheet: RawTable, found: list[str], labels: Labels) -> list[str]:
    """One of several label columns if all that can be read say the same; otherwise all of them."""
    readings = {}
    for name in found:
        try:
            readings[name] = classify(sheet.frame[name], labels, sheet.source)[0].tobytes()
        except InputError:
            continue
    return list(readings)[:1] if len(set(readings.values())) == 1 else found


def _candidates(sheet: RawTable, named: list[str]) -> str:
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
    keyed = [(_key(column), column) for column in frame]
    sure = [column.name for key, column in keyed if key in roles.LABELS]
    likely = [column.name for key, column in keyed if key in roles.MAYBE_LABELS and is_plain(column)]
    second = [
        column.name
        for key, column in keyed
        if key in roles.SECOND_LABELS or (key in roles.MAYBE_SECOND_LABELS and _has_words(column))
    ]
    return sure or likely, list(dict.fromkeys([*sure, *likely, *second]))


def _key(column: pl.Series) -> str:
    return roles.key(re.sub(r"\.\d+$", "", column.name))


def _has_words(column: pl.Series) -> bool:
    values = (fold(text) for text in to_text(column.head(roles.HEAD).unique()).drop_nulls())
    return any(value not in MISSING and value[:1].isalpha() and value != "inf" for value in values)
