"""Finding the column that holds the labels, and the other columns that would give them away."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.errors import InputError, listing, suggestion
from redan.data import roles
from redan.data.cells import to_text
from redan.data.flows.layouts import Layout
from redan.data.labels import REASONS, Labels, classify, fold, is_plain
from redan.data.raw_table import RawTable
from redan.data.values import MISSING

# The distinct values of a label column that `label_sample` keeps.
MAX_LABELS = 100_000
# A column with at most this many values is suggested as the label in messages.
_MAX_SUGGESTED_VALUES = 20


class LabelColumns(NamedTuple):
    """What the names and values of a frame's columns say about labels."""

    # The columns that could be the label.
    candidates: list[str]
    # Those, and the columns that describe the label further.
    all: list[str]


def label_columns(frame: pl.DataFrame) -> LabelColumns:
    """The columns of `frame` that hold labels of any sort."""
    keyed = [(_name_key(column), column) for column in frame]
    sure = [column.name for key, column in keyed if key in roles.LABEL_NAMES]
    likely = [column.name for key, column in keyed if key in roles.POSSIBLE_LABEL_NAMES and is_plain(column)]
    second = [
        column.name
        for key, column in keyed
        if key in roles.SECOND_LABEL_NAMES
        or (key in roles.POSSIBLE_SECOND_LABEL_NAMES and _has_words(column))
    ]
    return LabelColumns(candidates=sure or likely, all=list(dict.fromkeys([*sure, *likely, *second])))


def with_labels_in_frame(raw: RawTable, labels: Labels) -> RawTable:
    """The raw table, with every column that may hold labels moved from its block to its frame."""
    suspects = filter(roles.names_label, raw.block_names) if raw.named and not raw.implicit_zeros else ()
    named = (_column_called(name, raw.columns) for name in (labels.column, labels.family) if name)
    return raw.spill([*suspects, *filter(None, named)])


def label_sample(chunks: Iterable[RawTable], labels: Labels) -> RawTable:
    """A small stand-in for all the chunks, from which the same labels are found. Only its frame counts.

    It has the first rows, a row for each value of every column that could be the label, and a row for each
    pair of values of two such columns, which shows whether they agree.
    """
    sample = None
    for chunk in chunks:
        raw = with_labels_in_frame(chunk, labels)
        frame = raw.frame if sample is None else pl.concat([sample.frame, raw.frame])
        chosen = labels.column and _column_called(labels.column, raw.columns)
        label_names = roles.LABEL_NAMES | roles.POSSIBLE_LABEL_NAMES
        by_name = [column for column in frame if column.name == chosen or _name_key(column) in label_names]
        # Without a header, any text column could be the label.
        others = pl.DataFrame() if raw.named else frame.drop(column.name for column in by_name)
        texts = [column for column in others if column.dtype == pl.String]
        paired = by_name + [column for column in texts if column.n_unique() <= roles.MAX_CATEGORIES]
        pairs = [pl.DataFrame(list(pair)).to_struct() for pair in combinations(paired, 2)]
        keep = np.arange(frame.height) < roles.HEAD_CELLS
        for column in (*by_name, *texts, *pairs):
            keep[column.is_first_distinct().arg_true().head(MAX_LABELS).to_numpy()] = True
        sample = replace(raw, frame=frame.filter(keep))
    assert sample is not None
    return sample


def family_column(raw: RawTable, labels: Labels) -> str | None:
    """The column that `--family` names, if it is given."""
    if not labels.family:
        return None
    if (column := _column_called(labels.family, raw.columns)) is None:
        raise _no_such_column(raw, labels.family, "--family")
    return column


def find_label(
    raw: RawTable, labels: Labels, *, needed: bool, y: pl.Series | None, from_file: bool
) -> tuple[str | None, list[str]]:
    """The label column, if there is a plain one, and all the columns that hold labels of any sort.

    `raw` comes from `with_labels_in_frame` or `label_sample`. With `needed`, finding none is an error, whose
    remedy depends on `from_file`. Where `y` gives labels apart from the columns, no column is the label.
    """
    chosen = _column_called(labels.column, raw.columns) if labels.column else None
    if labels.column and chosen is None and needed:
        raise _no_such_column(raw, labels.column, "--label")
    candidates, holding_labels = label_columns(raw.frame)
    if not raw.named and not candidates:
        candidates = [column.name for column in raw.frame if column.dtype == pl.String and is_plain(column)]
        holding_labels = candidates
    if y is None and chosen is None:
        if len(candidates) > 1:
            candidates = _one_if_all_agree(raw, candidates, labels)
        if len(candidates) == 1:
            chosen = candidates[0]
        elif needed:
            problem = "more than one label column" if candidates else "no plain label column"
            remedy = "Name it with --label COLUMN" if from_file else "Give y, or name it with label="
            raise InputError(f"{raw.source} has {problem}. {remedy}. {_suggestions(raw, holding_labels)}")
    truth = raw.frame[chosen] if y is None and chosen else y
    if truth is not None:
        holding_labels = [
            name for name in holding_labels if not _is_feature_after_all(raw.frame[name], truth)
        ]
    if chosen:
        holding_labels = list(dict.fromkeys([chosen, *holding_labels]))
    return (chosen if y is None else None), holding_labels


class LabelMapping:
    """The class of each label, decided once for all the chunks of an input.

    `written` has every label of the input, or is None without any. `layout` is its flow layout. Unless they
    are `needed`, the labels are used only if every row has a plain one.
    """

    def __init__(
        self, written: pl.Series | None, labels: Labels, source: str, layout: Layout | None, *, needed: bool
    ) -> None:
        self.notes: list[str] = []
        self.malicious_sorts_first = False
        self._written = written
        self._classes: NDArray[np.int8] | None = None
        if written is None:
            return
        group = layout.family if layout else str
        try:
            classes, note = classify(written, labels, source, group=group, attack_names=layout is not None)
        except InputError:
            if needed:
                raise
            return
        if needed and not (classes >= 0).any():
            raise InputError(
                f"{source} has no malicious or benign row. {note} Choose with --malicious and --benign."
            )
        if needed or (classes >= 0).all():
            self._classes = classes
            self.notes = [note]
            if not written.dtype.is_numeric() and (first := written.cast(pl.String).arg_min()) is not None:
                self.malicious_sorts_first = bool(classes[first] == 1) and str(written[first])[:1].isalpha()

    def apply(self, raw: RawTable, *, sampled: bool) -> tuple[RawTable, NDArray[np.int8] | None]:
        """A chunk's labelled rows, and their classes. Unless `sampled`, `written` was this chunk's column."""
        if self._written is None or self._classes is None:
            return raw, None
        classes = _look_up(raw, self._written, self._classes) if sampled else self._classes
        if (labelled := classes >= 0).all():
            return raw, classes
        left_out = Counter({reason: int((classes == code).sum()) for code, reason in REASONS.items()})
        return replace(raw.filter(labelled), skipped=dict(Counter(raw.skipped) + left_out)), classes[labelled]


def _look_up(raw: RawTable, sample: pl.Series, classes: NDArray[np.int8]) -> NDArray[np.int8]:
    """The class of each row of a chunk, given the class of each label in a sample."""
    known = to_text(sample)
    is_first = known.is_first_distinct()
    found = to_text(raw.frame[sample.name]).replace_strict(
        known.filter(is_first), pl.Series(classes).filter(is_first), default=None, return_dtype=pl.Int8
    )
    if found.has_nulls():
        raise InputError(
            f"{raw.source} has over {MAX_LABELS:,} different labels in {sample.name!r}. "
            "Name the true label column with --label."
        )
    return found.to_numpy()


def _is_feature_after_all(column: pl.Series, truth: pl.Series) -> bool:
    """A numeric column called `y` or `target` is a feature where it does not follow from the labels."""
    if roles.key(column.name) not in roles.POSSIBLE_LABEL_NAMES or _has_words(column):
        return False
    pairs = pl.DataFrame({"column": column, "truth": truth}).n_unique()
    varies_within_a_class = pairs > truth.n_unique()
    return varies_within_a_class or (column.n_unique() == 1 and pairs > 1)


def _one_if_all_agree(raw: RawTable, candidates: list[str], labels: Labels) -> list[str]:
    """The first of several label columns, if all that can be read say the same. Otherwise all of them."""
    classes = {}
    for name in candidates:
        try:
            classes[name] = classify(raw.frame[name], labels, raw.source)[0].tobytes()
        except InputError:
            continue
    return list(classes)[:1] if len(set(classes.values())) == 1 else candidates


def _no_such_column(raw: RawTable, name: str, option: str) -> InputError:
    hint = suggestion(name, raw.columns) or f" {_suggestions(raw, [])}"
    return InputError(f"{raw.source} has no column {name!r} for {option}.{hint}")


def _suggestions(raw: RawTable, likeliest: list[str]) -> str:
    few_values = [column.name for column in raw.frame if column.n_unique() <= _MAX_SUGGESTED_VALUES]
    ends = [*raw.columns[-1:], *raw.columns[:1]]
    return f"Candidates: {listing(dict.fromkeys([*likeliest, *reversed(few_values), *ends]))}."


def _column_called(name: str, columns: tuple[str, ...]) -> str | None:
    """The column that the user means, padding and case aside."""
    if name in columns:
        return name
    close = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    return close[0] if len(close) == 1 else None


def _name_key(column: pl.Series) -> str:
    """The key of a column's name, without the suffix that marks a repeat, as in `Label.1`."""
    return roles.key(re.sub(r"\.\d+$", "", column.name))


def _has_words(column: pl.Series) -> bool:
    values = (fold(text) for text in to_text(column.head(roles.HEAD_CELLS).unique()).drop_nulls())
    return any(value not in MISSING and value[:1].isalpha() and value != "inf" for value in values)
