"""A bottom-k sketch of a model's malicious training rows, by which an audit recognises its training data.

Fresh data also shares rows with the training data, since some feature vectors are common. The comparison
therefore rests on singletons, the rows that occur once, and on the Good-Turing estimate of how often fresh
data would repeat one. The sketch holds 32-bit hashes, and no cell of any row.
"""

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from redan.core.arrays import Ints, Matrix, blocks, stored_cells, take_columns
from redan.core.errors import InputError
from redan.core.hashing import row_hashes
from redan.core.stats import wilson
from redan.data.table import BaseTable

# The key of the sketch among an exported file's attributes.
METADATA_KEY = "redan_training_rows"
# The most distinct rows in a sketch, at five bytes each. Beyond it, those with the lowest hashes are kept.
SKETCH_SIZE = 8_192
# A table is mostly training data when this share of its singletons are the model's singletons.
SUBSET_SHARE = 0.5
# A table contains the training data when it has this share of the model's singletons.
SUPERSET_SHARE = 0.9
_MAX_HASH = 2**32 - 1
_MAX_COUNT = 255
_HEADER = np.dtype([("max_hash", "<u4"), ("rows", "<u8"), ("checksum", "<u8")])
_ENTRY = np.dtype([("hash", "<u4"), ("count", "u1")])


@dataclass(frozen=True)
class Overlap:
    """How a table's malicious rows compare with a model's."""

    # The share of the table's distinct malicious rows that the model was fitted on.
    share: float
    # Whether the table is the training data, is mostly drawn from it, or contains it.
    is_training_data: bool


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The hashes of the malicious rows that a model was fitted on."""

    # Sorted and distinct: every training hash up to `max_hash`, and how often each occurred.
    hashes: NDArray[np.uint32]
    counts: NDArray[np.uint8]
    max_hash: int
    # The number of malicious training rows, and the sum of their hashes. Repeats count in both.
    rows: int
    checksum: int

    @classmethod
    def of(cls, table: BaseTable, inputs: Ints | None = None, size: int = SKETCH_SIZE) -> Self:
        """Sketch a training table. `inputs` are the model's columns in it, by default all."""
        every = _malicious_hashes(table, inputs)
        hashes, counts = np.unique(every, return_counts=True)
        return cls(
            hashes=hashes[:size],
            counts=np.minimum(counts[:size], _MAX_COUNT).astype(np.uint8),
            max_hash=int(hashes[size - 1]) if len(hashes) > size else _MAX_HASH,
            rows=len(every),
            checksum=int(every.sum(dtype=np.uint64)),
        )

    def overlap(self, table: BaseTable, inputs: Ints | None = None) -> Overlap:
        """Compare a table with the training data. `inputs` are the model's columns in it, by default all."""
        every = _malicious_hashes(table, inputs)
        if (len(every), int(every.sum(dtype=np.uint64))) == (self.rows, self.checksum):
            return Overlap(share=1.0, is_training_data=True)
        hashes, counts = np.unique(every[every <= self.max_hash], return_counts=True)
        if not len(hashes):
            return Overlap(share=0.0, is_training_data=False)
        singletons = self.hashes[self.counts == 1]

        # Good-Turing: with N1 singletons and N2 rows seen twice in n, a fresh row is new with chance N1 / n,
        # and repeats a singleton with chance 2 N2 / n. This is the most that the second's share can be.
        paired = 2 * int((self.counts == 2).sum())
        repeat_share = wilson(paired, paired + len(singletons))[1] if len(singletons) else 1.0
        rare = hashes[(counts == 1) & ~np.isin(hashes, self.hashes[self.counts > 1])]
        # Training rows without repeats, beside a table with some, were deduplicated. That voids the estimate.
        deduplicated = len(singletons) == len(self.hashes) and counts.max() > 1
        least_share = 1.0 if deduplicated else SUBSET_SHARE
        is_subset = _exceeds_chance(rare, singletons, least_share, chance=repeat_share)

        # The same estimate gives the mean number of times that fresh data of this size has each singleton.
        visits = len(every) / self.rows * repeat_share / (1 - repeat_share) if repeat_share < 1 else math.inf
        is_superset = _exceeds_chance(singletons, hashes, SUPERSET_SHARE, chance=-math.expm1(-visits))
        return Overlap(float(np.isin(hashes, self.hashes).mean()), is_subset or is_superset)

    def may_hold(self, table: BaseTable, inputs: Ints | None = None) -> NDArray[np.bool_]:
        """For each malicious row of a table: False if the model was surely not fitted on it."""
        hashes = _malicious_hashes(table, inputs)
        return (hashes > self.max_hash) | np.isin(hashes, self.hashes)

    def to_text(self) -> str:
        """The sketch in Base64, as files hold it."""
        header = np.array((self.max_hash, self.rows, self.checksum), _HEADER)
        entries = np.rec.fromarrays([self.hashes, self.counts], dtype=_ENTRY)
        return base64.b64encode(header.tobytes() + entries.tobytes()).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        """The sketch that `to_text` wrote. Raises ValueError for any other text."""
        data = base64.b64decode(text, validate=True)
        max_hash, rows, checksum = np.frombuffer(data, _HEADER, count=1)[0].item()
        entries = np.frombuffer(data, _ENTRY, offset=_HEADER.itemsize)
        if not 0 < len(entries) <= rows:
            raise ValueError("its record of the training rows is malformed")
        return cls(entries["hash"].copy(), entries["count"].copy(), max_hash, rows, checksum)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, object]) -> Self | None:
        """The sketch among a model file's attributes, if Redan exported the file."""
        text = metadata.get(METADATA_KEY)
        try:
            return cls.from_text(text) if isinstance(text, str) else None
        except ValueError as error:
            raise InputError(f"The model's {METADATA_KEY!r} is damaged. Export the model again.") from error


def _exceeds_chance(hashes: Ints, among: Ints, least_share: float, chance: float) -> bool:
    """Whether `least_share` of the hashes are `among` the others, and clearly more than `chance` explains."""
    found = int(np.isin(hashes, among).sum())
    return found > 0 and found >= least_share * len(hashes) and wilson(found, len(hashes))[0] > chance


def _malicious_hashes(table: BaseTable, inputs: Ints | None) -> NDArray[np.uint32]:
    """A hash for each malicious row, or for each row of a table without labels."""
    parts = [np.empty(0, np.uint64)]
    for chunk in table.chunks():
        rows = np.arange(len(chunk)) if chunk.y is None else np.flatnonzero(chunk.y == 1)
        cells_per_row = stored_cells(chunk.X).size // max(1, len(chunk))
        for block in blocks(len(rows), cells_per_row):
            X = chunk.X[rows[block]]
            parts.append(row_hashes(_portable_rows(X if inputs is None else take_columns(X, inputs))))
    return (np.concatenate(parts) >> np.uint64(32)).astype(np.uint32)


def _portable_rows(X: Matrix) -> Matrix:
    """The rows as every file format keeps them: in float32, with 0 for missing and infinite cells."""
    if X.dtype == np.uint8:
        return X
    with np.errstate(over="ignore"):
        X = X.astype(np.float32)
    np.nan_to_num(stored_cells(X), copy=False, posinf=0, neginf=0)
    return X
