"""Tables to files that `read_table` reads back, and their digest."""

import bz2
import gzip
import hashlib
import json
import lzma
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
from scipy import sparse

from redan.core.arrays import blocks, to_dense
from redan.core.errors import InputError
from redan.core.output_kinds import TABLE
from redan.core.outputs import Output, replacing
from redan.data.cells import to_text
from redan.data.features import to_frame
from redan.data.formats.binary import write_npz
from redan.data.formats.svmlight import write_svmlight
from redan.data.raw_table import RawTable
from redan.data.table import BaseTable, Table, indicator

_PACKERS: dict[str, Callable[..., Any]] = {
    ".gz": partial(gzip.open, compresslevel=6),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def write_table(table: Table, path: Path) -> None:
    """Write the rows, with their side columns and labels as written, in the format of the suffix.

    It replaces only a table that Redan wrote, and that has not been edited since.
    """
    with replacing(Output(Path(path), TABLE)) as (file,):
        dump_table(table, file, Path(path))


def dump_table(table: Table, file: IO[bytes], path: Path) -> None:
    """As `write_table`, to an open file that will be named `path`."""
    _, writer = writer_for(path)
    with compressed(file, path) as stream:
        writer(table, stream)


def compressed(file: IO[bytes], path: Path) -> AbstractContextManager[IO[bytes]]:
    """A stream into the open `file`, which compresses as the suffix of `path` says."""
    packer = _PACKERS.get(path.suffix.lower())
    return packer(file, "wb") if packer else nullcontext(file)


def writer_for(path: Path) -> tuple[Callable[..., Any], Callable[[Table, IO[bytes]], None]]:
    """What opens a file of this name, and what writes to it. Refuses a suffix that has none."""
    packer = _PACKERS.get(path.suffix.lower())
    suffix = (Path(path.stem) if packer else path).suffix.lower()
    if suffix not in _WRITERS or (packer and suffix in (".parquet", ".npz")):
        ending = suffix + path.suffix if packer else suffix
        raise InputError(f"Cannot write a table as {ending!r}. End the name in one of {', '.join(_WRITERS)}.")
    return packer or open, _WRITERS[suffix]


def csv_opener(path: Path) -> Callable[..., Any]:
    """What opens a CSV file of this name. Refuses a suffix that promises another format."""
    packer = _PACKERS.get(path.suffix.lower())
    suffix = (Path(path.stem) if packer else path).suffix.lower()
    if suffix != ".csv" and suffix in (*_WRITERS, ".json", ".xlsx", ".zip", ".zst"):
        raise InputError(f"Cannot write {path}: it would hold CSV. End the name in .csv or .csv.gz.")
    return packer or open


def _side(table: Table) -> list[pl.Series]:
    """The columns to write beside the features."""
    features = {*table.names, *table.categories}
    side = [table.side_column(name) for name in table.side_names if name not in features]
    if table.y is not None and table.label is None:
        side = [column for column in side if column.name != "label"] + [pl.Series("label", table.y)]
    return side


def _in_order(table: Table, names: Iterable[str]) -> list[str]:
    """Columns in the input's order, and any new ones last."""
    place = {name: at for at, name in enumerate(table.columns)}
    return sorted(names, key=lambda name: place.get(name, len(place)))


def _frame(table: Table, rows: slice, exact: bool = False) -> pl.DataFrame:
    """With `exact`, float32 is widened, so that its text reads back as the same number."""
    X = table.X[rows].astype(np.float64) if exact and table.X.dtype == np.float32 else table.X[rows]
    features = to_frame(X, table.names, table.categories).fill_nan(None)
    columns = {column.name: column for column in (*features, *(column[rows] for column in _side(table)))}
    return pl.DataFrame([columns[name] for name in _in_order(table, columns)])


def _delimited(table: Table, file: IO[bytes], separator: str) -> None:
    if table.X.dtype == np.uint8 and not table.categories:
        _bits(table, file, separator)
        return
    for rows in list(blocks(*table.X.shape)) or [slice(0)]:
        text = _frame(table, rows, exact=True).write_csv(separator=separator, include_header=not rows.start)
        file.write(text.encode())


def _bits(table: Table, file: IO[bytes], separator: str) -> None:
    """0/1 cells go straight to bytes: through a frame, a wide table would take minutes."""

    def joined(cells: Iterable[str | None]) -> bytes:
        quoted = (
            '"' + cell.replace('"', '""') + '"' if cell and special.search(cell) else cell for cell in cells
        )
        return separator.join(cell or "" for cell in quoted).encode()

    special = re.compile(f'[{separator}"\r\n]')
    side = {column.name: to_text(column).to_list() for column in _side(table)}
    order = _in_order(table, [*table.names, *side])
    before = list(takewhile(side.__contains__, order))
    after = [name for name in side if name not in before]
    file.write(joined([*before, *table.names, *after]) + b"\n")
    for rows in blocks(*table.X.shape):
        pairs = to_dense(table.X[rows], "<u2") + np.uint16(ord("0") + 256 * ord(separator))
        for row, cells in enumerate(pairs, rows.start):
            left, right = (
                [joined(side[name][row] for name in names)] if names else [] for names in (before, after)
            )
            file.write(separator.encode().join([*left, cells.tobytes()[:-1], *right]) + b"\n")


def _parquet(table: Table, file: IO[bytes]) -> None:
    _frame(table, slice(None)).write_parquet(file)


def _json(table: Table, file: IO[bytes]) -> None:
    if table.open_ended and table.named and table.X.dtype == np.uint8 and not table.categories:
        names = pl.Series(table.names).gather(table.X.indices).to_list()
        lists = [names[start:stop] for start, stop in pairwise(table.X.indptr)]
        file.write(
            pl.DataFrame([*_side(table), pl.Series("features", lists, pl.List(pl.String))])
            .write_ndjson()
            .encode()
        )
        return
    for rows in blocks(*table.X.shape):
        # JSON has no infinity, and Polars would write null. A column that has one goes as text.
        columns = (
            column.cast(pl.String) if column.dtype.is_float() and column.is_infinite().any() else column
            for column in _frame(table, rows, exact=True)
        )
        file.write(pl.DataFrame(list(columns)).write_ndjson().encode())


def _npz(table: Table, file: IO[bytes]) -> None:
    text = tuple(indicator(column, value) for column, values in table.categories.items() for value in values)
    indicators = set(text)
    numbers = table.keep(tuple(name for name in table.names if name not in indicators))
    loose = [*to_frame(table.keep(text).X, text, table.categories), *map(to_text, _side(table))]
    sheet = RawTable.of_matrix(table.source, numbers.X, numbers.names, pl.DataFrame(loose))
    order = tuple(_in_order(table, sheet.columns))
    write_npz(replace(sheet, columns=order, named=table.named, open_ended=table.open_ended), table.y, file)


_WRITERS: dict[str, Callable[[Table, IO[bytes]], None]] = {
    ".csv": partial(_delimited, separator=","),
    ".tsv": partial(_delimited, separator="\t"),
    ".parquet": _parquet,
    ".npz": _npz,
    ".jsonl": _json,
    ".svm": write_svmlight,
    ".svmlight": write_svmlight,
    ".libsvm": write_svmlight,
}


def digest(table: BaseTable) -> str:
    """SHA-256 of the names, values and labels: the same however the values are stored or cut in chunks."""
    where, what, width, length = hashlib.sha256(), hashlib.sha256(), len(table.names), 0
    for chunk in table.chunks():
        X = chunk.X
        for block in [slice(0, len(chunk))] if sparse.issparse(X) else blocks(*X.shape):
            if sparse.issparse(X):
                at = np.repeat(np.arange(len(chunk), dtype=np.int64) * width, np.diff(X.indptr)) + X.indices
                values = X.data
            else:
                cells = to_dense(X[block], X.dtype).ravel()
                at = np.flatnonzero(cells != 0)
                values = cells[at]
            at += (length + block.start) * width
            where.update(at.astype("<i8", copy=False).data)
            # NaN has many bit patterns, and 1, the commonest value by far, needs no bytes of its own.
            other = values != 1
            values = np.where(np.isnan(values[other]), np.nan, values[other])
            what.update(np.column_stack([at[other], values]).tobytes())
        length += len(chunk)
    sha = hashlib.sha256(json.dumps([table.names, length, chunk.y is None]).encode())
    sha.update(where.digest() + what.digest())
    for chunk in table.chunks():
        if chunk.y is not None:
            sha.update(chunk.y.astype(np.int8).tobytes())
    return sha.hexdigest()
