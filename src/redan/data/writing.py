"""Tables to files that `read_table` reads back, and their digest."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
from scipy import sparse

from redan.core.arrays import blocks, to_dense
from redan.core.errors import InputError
from redan.data.binary import write_npz
from redan.data.cells import to_text
from redan.data.features import to_frame
from redan.data.sheet import Sheet
from redan.data.svmlight import write_svmlight
from redan.data.table import HOST, TIME, Table, indicator

_PACKERS: dict[str, Callable[..., Any]] = {
    ".gz": partial(gzip.open, compresslevel=6),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def write_table(table: Table, path: Path) -> None:
    """Write the rows, with their side columns and labels as written, in the format of the suffix."""
    opener, writer = writer_for(Path(path))
    with opener(path, "wb") as file:
        writer(table, file)


def writer_for(path: Path) -> tuple[Callable[..., Any], Callable[[Table, IO[bytes]], None]]:
    """What opens a file of this name, and what writes to it. Refuses a suffix that has none."""
    packer = _PACKERS.get(path.suffix.lower())
    suffix = (Path(path.stem) if packer else path).suffix.lower()
    if suffix not in _WRITERS or (packer and suffix in (".parquet", ".npz")):
        ending = suffix + path.suffix if packer else suffix
        raise InputError(f"Cannot write a table as {ending!r}. End the name in one of {', '.join(_WRITERS)}.")
    return packer or open, _WRITERS[suffix]


def _side(table: Table) -> list[pl.Series]:
    """The columns to write beside the features."""
    own = {TIME, HOST, *table.names, *table.categories}
    side = [] if table.side is None else [column for column in table.side if column.name not in own]
    if table.y is not None and table.label is None:
        side = [column for column in side if column.name != "label"] + [pl.Series("label", table.y)]
    return side


def _frames(table: Table) -> Iterator[pl.DataFrame]:
    place = {name: at for at, name in enumerate(table.columns)}
    side = _side(table)
    for block in blocks(*table.X.shape):
        features = to_frame(table.X[block], table.names, table.categories).fill_nan(None)
        columns = [*features, *(column[block] for column in side)]
        yield pl.DataFrame(sorted(columns, key=lambda column: place.get(column.name, len(place))))


def _delimited(table: Table, file: IO[bytes], separator: str) -> None:
    for at, frame in enumerate(_frames(table)):
        text = io.BytesIO()
        frame.write_csv(text, separator=separator, include_header=at == 0)
        file.write(text.getbuffer())


def _parquet(table: Table, file: IO[bytes]) -> None:
    pl.concat(_frames(table)).write_parquet(file)


def _json(table: Table, file: IO[bytes]) -> None:
    for frame in _frames(table):
        file.write(frame.write_ndjson().encode())


def _npz(table: Table, file: IO[bytes]) -> None:
    text = tuple(indicator(column, value) for column, values in table.categories.items() for value in values)
    indicators = set(text)
    numbers = table.keep(tuple(name for name in table.names if name not in indicators))
    loose = [*to_frame(table.keep(text).X, text, table.categories), *map(to_text, _side(table))]
    sheet = Sheet.of_matrix(table.source, numbers.X, numbers.names, pl.DataFrame(loose))
    place = {name: at for at, name in enumerate(table.columns)}
    order = tuple(sorted(sheet.columns, key=lambda name: place.get(name, len(place))))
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


def digest(table: Table) -> str:
    """SHA-256 of the names, values and labels: the same however the values are stored."""
    sha = hashlib.sha256(json.dumps([table.names, len(table), table.y is None]).encode())
    where, what = hashlib.sha256(), hashlib.sha256()
    X, width = table.X, len(table.names)
    for block in [slice(0, len(table))] if sparse.issparse(X) else blocks(*X.shape):
        if sparse.issparse(X):
            at = np.repeat(np.arange(len(table), dtype=np.int64) * width, np.diff(X.indptr)) + X.indices
            values = X.data
        else:
            cells = to_dense(X[block], X.dtype).ravel()
            found = np.flatnonzero(cells != 0)
            at, values = found + block.start * width, cells[found]
        where.update(at.astype("<i8", copy=False).data)
        # NaN has many bit patterns, and 1, the commonest value by far, needs no bytes of its own.
        other = values != 1
        what.update(
            np.column_stack([at[other], np.where(np.isnan(values[other]), np.nan, values[other])]).tobytes()
        )
    sha.update(where.digest() + what.digest())
    if table.y is not None:
        sha.update(table.y.astype(np.int8).tobytes())
    return sha.hexdigest()
