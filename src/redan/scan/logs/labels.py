"""The labels of a connection log, as three classes: scan, benign, and neither."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.errors import InputError, listing, suggestion
from redan.data import roles
from redan.data.cells import to_text
from redan.data.flows.zeek import LABEL_JOINT
from redan.data.labels import Labels, fold
from redan.scan.records import BENIGN, SCAN, UNLABELLED

_SCAN_WORDS = re.compile(r"scan|recon")
_BENIGN_WORDS = re.compile(r"^(0|false|benign|normal)$|from-normal")


@dataclass(frozen=True)
class LabelColumns:
    """Where a log keeps its labels."""

    # The labels' own names, and the columns that hold them. IoT-23 has two labels in one column.
    names: tuple[str, ...]
    columns: tuple[str, ...]
    labels: Labels

    @classmethod
    def find(cls, header: Sequence[str], labels: Labels, source: str) -> Self:
        """The column that `labels` names, or else all whose names suggest a label."""
        column_of = {name: column for column in header for name in re.split(LABEL_JOINT, column)}
        if labels.column is None:
            names = [name for name in column_of if roles.names_label(name) or name == "type"]
        elif labels.column in column_of:
            names = [labels.column]
        else:
            hint = suggestion(labels.column, column_of) or f" It has {listing(column_of)}."
            raise InputError(f"{source} has no column {labels.column!r}.{hint}")
        return cls(tuple(names), tuple(dict.fromkeys(column_of[name] for name in names)), labels)

    def classes(self, frame: pl.DataFrame) -> NDArray[np.int8]:
        """The class of each row. With no label columns, every row is benign."""
        if not self.columns:
            return np.full(frame.height, BENIGN, np.int8)
        cells = pl.DataFrame([to_text(frame[column]).fill_null("") for column in self.columns])
        joined = cells.select(pl.concat_str(pl.all(), separator="  ")).to_series()
        distinct = joined.unique()
        classes = [self._class_of([fold(part) for part in re.split(LABEL_JOINT, text)]) for text in distinct]
        return joined.replace_strict(distinct, classes, return_dtype=pl.Int8).to_numpy()

    def _class_of(self, values: list[str]) -> int:
        """The class of a row with these labels. Other attacks are neither scans nor benign."""
        if self.labels.malicious:
            is_scan = any(fold(name) in values for name in self.labels.malicious)
        else:
            is_scan = any(map(_SCAN_WORDS.search, values)) or values in (["1"], ["true"], ["malicious"])
        if is_scan:
            return SCAN
        if self.labels.benign:
            is_benign = any(fold(name) in values for name in self.labels.benign)
        else:
            is_benign = any(map(_BENIGN_WORDS.search, values))
        return BENIGN if is_benign else UNLABELLED
