"""The svmlight (LIBSVM) format: a label, then `index:value` pairs.

A file does not say whether its indices start at 0 or at 1, and a shift by one column makes any result
meaningless. The base is settled by `--index-base`, a comment, an index 0, the model's width, or the model's
scores (`based_for`). Failing all of those, `align` refuses the table.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Floats, Matrix, to_csr
from redan.core.errors import InputError
from redan.data.cells import canonical_csr, downcast, to_text
from redan.data.delong import plausible_readings
from redan.data.raw_table import RawTable
from redan.data.streams import decode
from redan.data.table import Table, TableT, default_names

# Up to 1,000 comments and lines with a label alone, and then a line with a pair.
_START = re.compile(
    rb"(?:[ \t]*+(?:[-+]?[\d.]++[ \t]*+)?(?:#.*+)?\r?\n){0,1000}+"
    rb"(?:[ \t]*+[^\s:,;#]++(?=[ \t]))?[ \t]*+(?:qid:\d+[ \t]+)?\d++:[^\s:,;]++\s"
)
# By base, the comment that scikit-learn writes, within the first bytes, if it is given a comment of its own.
_BASE_COMMENTS = (b"# Column indices are zero-based", b"# Column indices are one-based")
_COMMENT_BYTES = 1000
# Redan's own second line, followed by a JSON list.
_NAMES_COMMENT = b"# Column names: "


def is_svmlight(start: bytes) -> bool:
    """Whether a file that starts so is in this format."""
    return start.startswith(_BASE_COMMENTS) or _START.match(start) is not None


def read_svmlight(source: str, chunks: Iterable[bytes]) -> Iterator[RawTable]:
    """One raw table for each chunk. Its columns are the indices as written, until `rebase` shifts them."""
    lines_read = 0
    names = None
    declared: set[int] = set()
    for chunk in chunks:
        lines = pl.Series("line", decode(chunk).split("\n")[:-1], pl.String)
        raw = _parse(source, lines, lines_read)
        if not lines_read:
            names = _names_in_comment(chunk, source)
            declared = {base for base, text in enumerate(_BASE_COMMENTS) if text in chunk[:_COMMENT_BYTES]}
        lines_read += len(lines)
        if declared and raw.index_bases:
            raw = replace(raw, index_bases=raw.index_bases & declared)
        yield raw if names is None else _with_names(raw, names)


def rebase(raw: RawTable, index_base: int | None) -> RawTable:
    """A chunk whose first column is the first feature. An open base is read as 1 for the time being."""
    assert raw.index_bases is not None
    bases = raw.index_bases if index_base is None else raw.index_bases & {index_base}
    if not bases:
        raise InputError(
            f"{raw.source} cannot have one index base. Indices start at 0 where 0 occurs, or as a comment "
            "says. Check --index-base, and that all the files count from the same index."
        )
    raw = replace(raw, index_bases=bases)
    if len(bases) == 1:
        raw = raw.noting(f"Indices start at {min(bases)}.")
    if 1 not in bases:
        return raw
    names = default_names(len(raw.block_names) - 1)
    return replace(raw, block=raw.block[:, 1:], block_names=names, columns=(*names, "label"))


def based_for(table: TableT, width: int, score: Callable[[Matrix], Floats]) -> TableT:
    """The table with its index base settled by a model, or as it is if the model cannot settle it.

    If the last index is the model's width, the base is 1. Otherwise it is the one under which the model
    tells the table's classes apart far better than under the other.

    It takes a table with `index_base_open`, and the model's `score` of rows of its `width`.
    """
    have = len(table.names)
    if have >= width:
        return replace(table, index_base_open=False)
    limits.COLUMNS.check(width, "The model")
    # The table is read as base 1, so under base 0 every column lies one further on.
    bases = plausible_readings(
        table, lambda rows: [score(_shift_columns(rows.X, shift, width)) for shift in (1, 0)]
    )
    if len(bases) != 1:
        return table
    (base,) = bases
    if base == 0:
        names = default_names(have + 1)
        table = table.remade(lambda chunk: _shift_columns(chunk.X, 1, have + 1), names=names)
        table = replace(table, columns=(*names, "label"), reread=None)
    return replace(table, index_base_open=False).noting(
        f"Indices start at {base}: the model tells the classes apart far better that way."
    )


def write_svmlight(table: Table, file: IO[bytes]) -> None:
    """Write features and labels only, with the names in a comment. Indices start at 0, or stay as read."""
    if table.layout or table.categories or "label" in table.position:
        raise InputError("svmlight cannot hold this table's text or flow records. Write it as .npz or .csv.")
    base = int(table.index_base_open)
    file.write(_BASE_COMMENTS[base] + b"\n")
    if table.named or not table.implicit_zeros:
        file.write(_NAMES_COMMENT + json.dumps(table.names).encode() + b"\n")
    labels = ["?"] * len(table) if table.y is None else table.y.tolist()
    if table.side is not None and table.label is not None:
        written = to_text(table.side[table.label]).str.strip_chars().fill_null("?")
        if written.str.contains(r"^[^\s:#]+$").all():
            labels = written.to_list()
    X = to_csr(table.X, np.uint8 if table.X.dtype == np.uint8 else np.float64)
    for label, start, stop in zip(labels, X.indptr, X.indptr[1:], strict=False):
        pairs = map("{}:{}".format, (X.indices[start:stop] + base).tolist(), X.data[start:stop].tolist())
        file.write(f"{' '.join([str(label), *pairs])}\n".encode())


def _shift_columns(X: Matrix, columns: int, width: int) -> Matrix:
    return sparse.csr_array((X.data, X.indices + columns, X.indptr), shape=(X.shape[0], width))


def _parse(source: str, lines: pl.Series, lines_before: int) -> RawTable:
    lines = lines.str.replace(r"#.*", "").str.replace(r"\sqid:\S*", "").str.strip_chars()
    line_numbers = (lines != "").arg_true().to_numpy().astype(np.int64) + lines_before + 1
    lines = lines.filter(lines != "")
    label = lines.str.extract(r"^([^\s:]+)(?:\s|$)").alias("label")
    pairs_by_row = lines.str.replace(r"^[^\s:]+(\s+|$)", "").str.extract_all(r"\S+")
    starts = np.r_[0, np.cumsum(pairs_by_row.list.len().to_numpy(), dtype=np.int64)]
    pairs = pairs_by_row.explode().drop_nulls()
    index_text, value_text = pairs.str.splitn(":", 2).struct.unnest()
    index = index_text.cast(pl.Float64, strict=False)
    value = value_text.cast(pl.Float64, strict=False)

    def refuse_any(wrong: pl.Series, problem: str) -> None:
        if wrong.any():
            at = wrong.arg_true()[0]
            line = line_numbers[np.searchsorted(starts, at, side="right") - 1]
            raise InputError(f"{source}, line {line}, has {pairs[at][:60]!r}, {problem}")

    malformed = ~index_text.str.contains(r"^[0-9]+$") | value.is_null()
    refuse_any(malformed, "which is not index:value. Write pairs such as 12:1.")
    limit = limits.COLUMNS
    refuse_any(index > limit.most, f"an index past the limit of {limit.most:,} {limit.unit}. {limit.remedy}")
    indices = index.to_numpy().astype(np.int32)
    width = int(indices.max(initial=0)) + 1
    bases = frozenset({0} if (indices == 0).any() else {0, 1})
    X = sparse.csr_array((value.to_numpy(writable=True), indices, starts), shape=(len(lines), width))
    if not X.has_canonical_format:
        cells = np.repeat(np.arange(len(lines)), np.diff(starts)) * width + indices
        refuse_any(~pl.Series(cells).is_first_distinct(), "a second value for that index. Keep one.")
    raw = RawTable.of_matrix(source, downcast(canonical_csr(X)), default_names(width), label.to_frame())
    return replace(raw, lines=line_numbers, named=False, implicit_zeros=True, index_bases=bases)


def _names_in_comment(start: bytes, source: str) -> tuple[str, ...] | None:
    second_line = b"".join(start.split(b"\n", 2)[1:2])
    if not second_line.startswith(_NAMES_COMMENT):
        return None
    with suppress(ValueError, TypeError, RecursionError):
        names = json.loads(second_line.removeprefix(_NAMES_COMMENT))
        # Joining and encoding fail unless every name is valid text.
        if isinstance(names, list) and "".join(names).encode() and len({*names, "label"}) > len(names):
            return tuple(names)
    raise InputError(f"{source}, line 2, is not a list of distinct column names. Write the file again.")


def _with_names(raw: RawTable, names: tuple[str, ...]) -> RawTable:
    if raw.block.shape[1] > len(names):
        raise InputError(
            f"{raw.source} has an index past its {len(names):,} column names. Write the file again."
        )
    return replace(
        raw,
        block=_shift_columns(raw.block, 0, len(names)),
        block_names=names,
        columns=(*names, "label"),
        named=True,
        implicit_zeros=False,
        index_bases=None,
    )
