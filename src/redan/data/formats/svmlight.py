"""The svmlight (libsvm) format: a label, then `index:value` pairs."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Floats, Matrix, to_csr
from redan.core.errors import InputError
from redan.data.cells import canonical_csr, narrowed, to_text
from redan.data.raw_table import RawTable
from redan.data.streams import decode
from redan.data.table import Table, numbered

# A line may have a label alone, so the first pair can lie some way down.
_START = re.compile(
    rb"(?:[ \t]*+(?:[-+]?[\d.]++[ \t]*+)?(?:#.*+)?\r?\n){0,1000}+"
    rb"(?:[ \t]*+[^\s:,;#]++(?=[ \t]))?[ \t]*+(?:qid:\d+[ \t]+)?\d++:[^\s:,;]++\s"
)
# scikit-learn writes these where it is given a comment.
_DECLARATIONS = (b"# Column indices are zero-based", b"# Column indices are one-based")
_DECLARED = tuple(f"The file says that its indices start at {base}." for base in (0, 1))
_HAS_ZERO = "Indices start at 0, since 0 occurs."
_GUESSED = (
    "Indices are guessed to start at 1, since 0 never occurs. If they start at 0, "
    "as scikit-learn's do by default, give --index-base 0."
)
_FITTED = (
    "Indices are guessed to start at {}: 0 never occurs, and the model tells the classes apart better "
    "that way. --index-base overrides."
)
_TRIAL_ROWS = 1000
_NAMES = b"# Column names: "


def is_svmlight(start: bytes) -> bool:
    return start.startswith(_DECLARATIONS) or _START.match(start) is not None


def read_svmlight(source: str, chunks: Iterable[bytes]) -> Iterator[RawTable]:
    """Sheets whose columns are the indices as written: `rebased` settles where they start."""
    above, names = 0, None
    for chunk in chunks:
        lines = pl.Series("line", decode(chunk).split("\n")[:-1], pl.String)
        sheet = _parse(source, lines, above)
        if not above:
            names = _names(chunk, source)
            sheet = sheet.noting(
                *(note for note, said in zip(_DECLARED, _DECLARATIONS, strict=True) if said in chunk[:999])
            )
        above += len(lines)
        yield sheet if names is None else _named(sheet, names)


def _parse(source: str, lines: pl.Series, above: int) -> RawTable:
    cleaned = lines.str.replace(r"#.*", "").str.replace(r"\sqid:\S*", "").str.strip_chars()
    numbers = (cleaned != "").arg_true().to_numpy().astype(np.int64) + above + 1
    cleaned = cleaned.filter(cleaned != "")
    label = cleaned.str.extract(r"^([^\s:]+)(?:\s|$)").alias("label")
    pairs = cleaned.str.replace(r"^[^\s:]+(\s+|$)", "").str.extract_all(r"\S+")
    starts = np.r_[0, np.cumsum(pairs.list.len().to_numpy(), dtype=np.int64)]
    written = pairs.explode().drop_nulls()
    halves = written.str.splitn(":", 2).struct.unnest()
    index, value = (half.cast(pl.Float64, strict=False) for half in halves)

    def refuse(wrong: pl.Series, problem: str) -> None:
        if wrong.any():
            at = wrong.arg_true()[0]
            line = numbers[np.searchsorted(starts, at, side="right") - 1]
            raise InputError(f"{source}, line {line}, has {written[at][:60]!r}{problem}")

    digits = halves.to_series(0).str.contains(r"^[0-9]+$")
    refuse(~digits | value.is_null(), ", which is not index:value. Write pairs such as 12:1.")
    most = limits.COLUMNS
    refuse(index > most.most, f", an index past the limit of {most.most:,} {most.unit}. {most.remedy}")
    indices = index.to_numpy().astype(np.int32)
    width = int(indices.max(initial=0)) + 1
    X = sparse.csr_array((value.to_numpy(writable=True), indices, starts), shape=(len(cleaned), width))
    if not X.has_canonical_format:
        cells = np.repeat(np.arange(len(cleaned)), np.diff(starts)) * width + indices
        refuse(~pl.Series(cells).is_first_distinct(), ", a second value for that index. Keep one.")
    sheet = RawTable.of_matrix(source, narrowed(canonical_csr(X)), numbered(width), label.to_frame())
    zero = (_HAS_ZERO,) if (indices == 0).any() else ()
    return replace(sheet, lines=numbers, named=False, open_ended=True, notes=zero)


def rebased(sheet: RawTable, base: int | None) -> RawTable:
    """Settle the index base once for all the files, and say how."""
    has_zero = _HAS_ZERO in sheet.notes
    declared = [at for at, note in enumerate(_DECLARED) if note in sheet.notes]
    if len({*declared, *([0] if has_zero else []), *([] if base is None else [base])}) > 1:
        raise InputError(
            f"{sheet.source} cannot have one index base. {' '.join(sheet.notes)} Check --index-base, "
            "and that all the files count from the same index."
        )
    if has_zero or declared == [0] or base == 0:
        return sheet
    if base is None and not declared:
        sheet = sheet.noting(_GUESSED)
    names = numbered(len(sheet.block_names) - 1)
    return replace(sheet, block=sheet.block[:, 1:], block_names=names, columns=(*names, "label"))


def base_is_guessed(table: Table) -> bool:
    return _GUESSED in table.notes


def based_for(table: Table, width: int, score: Callable[[Matrix], Floats]) -> Table:
    """A table whose index base was guessed, under the base at which a model best separates its classes.

    A wide file seldom uses its first feature, and one column's shift makes any result meaningless.
    """
    have = len(table.names)
    if have >= width or not all(table.counts):
        return table
    limits.COLUMNS.check(width, "The model")
    some = [np.arange(0, count, -(-count // _TRIAL_ROWS)) for count in table.counts]
    trial = table.gather(some[0], some[1])
    benign, malicious = (trial.X[np.flatnonzero(trial.y == label)] for label in (0, 1))

    def moved(X: Matrix, by: int, width: int) -> Matrix:
        return sparse.csr_array((X.data, X.indices + by, X.indptr), shape=(X.shape[0], width))

    gaps = [
        score(moved(malicious, by, width)).mean() - score(moved(benign, by, width)).mean() for by in (0, 1)
    ]
    if not abs(gaps[1] - gaps[0]) > 0:
        return table
    base = 0 if gaps[1] > gaps[0] else 1
    notes = tuple(_FITTED.format(base) if note == _GUESSED else note for note in table.notes)
    if base == 1:
        return replace(table, notes=notes)
    names = numbered(have + 1)
    return table.remade(
        lambda chunk: moved(chunk.X, 1, have + 1), names=names, columns=(*names, "label"), notes=notes
    )


def _names(start: bytes, source: str) -> tuple[str, ...] | None:
    line = start.split(b"\n", 2)[1:2]
    if not line or not line[0].startswith(_NAMES):
        return None
    try:
        names = json.loads(line[0].removeprefix(_NAMES))
        if isinstance(names, list) and "".join(names).encode() and len({*names, "label"}) > len(names):
            return tuple(names)
    except (ValueError, TypeError, RecursionError):
        pass
    raise InputError(f"{source}, line 2, is not a list of distinct column names. Write the file again.")


def _named(sheet: RawTable, names: tuple[str, ...]) -> RawTable:
    X = sheet.block
    if X.shape[1] > len(names):
        raise InputError(
            f"{sheet.source} has an index past its {len(names):,} column names. Write the file again."
        )
    X = sparse.csr_array((X.data, X.indices, X.indptr), shape=(len(sheet), len(names)))
    return replace(
        sheet, block=X, block_names=names, columns=(*names, "label"), named=True, open_ended=False, notes=()
    )


def write_svmlight(table: Table, file: IO[bytes]) -> None:
    """Features and labels only, counted from 0. The names go in a comment."""
    if table.layout or table.categories or "label" in table.position:
        raise InputError("svmlight cannot hold this table's text or flow records. Write it as .npz or .csv.")
    file.write(_DECLARATIONS[0] + b"\n")
    if table.named or not table.open_ended:
        file.write(_NAMES + json.dumps(table.names).encode() + b"\n")
    labels = ["?"] * len(table) if table.y is None else table.y.tolist()
    if table.side is not None and table.label is not None:
        written = to_text(table.side[table.label]).str.strip_chars().fill_null("?")
        labels = written.to_list() if written.str.contains(r"^[^\s:#]+$").all() else labels
    X = to_csr(table.X, np.uint8 if table.X.dtype == np.uint8 else np.float64)
    for label, start, stop in zip(labels, X.indptr, X.indptr[1:], strict=False):
        pairs = map("{}:{}".format, X.indices[start:stop].tolist(), X.data[start:stop].tolist())
        file.write(f"{' '.join([str(label), *pairs])}\n".encode())
