"""Writing a table to a file that `read_table` reads back, in the format of the file's suffix."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import IO, cast

import numpy as np
import polars as pl

from redan.core.arrays import blocks, to_dense
from redan.core.errors import InputError
from redan.core.output_kinds import TABLE
from redan.core.outputs import Output, atomic_write
from redan.data.cells import to_text
from redan.data.features import to_frame
from redan.data.formats.npz import write_npz
from redan.data.formats.svmlight import write_svmlight
from redan.data.raw_table import RawTable
from redan.data.table import Table, indicator

Writer = Callable[[Table, IO[bytes]], None]

# Level 6 is that of the gzip command. Python's 9 is several times slower, and saves little.
_COMPRESSORS: dict[str, Callable[[IO[bytes], str], object]] = {
    ".gz": partial(gzip.open, compresslevel=6),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_SELF_COMPRESSED = (".parquet", ".npz")
# Suffixes of formats that Redan does not write.
_FOREIGN_SUFFIXES = (".json", ".xlsx", ".zip", ".zst")


def write_table(table: Table, path: Path) -> None:
    """Write a table's rows, with their side columns and their labels as written.

    The suffix names the format. It replaces only a table that Redan wrote, and that is unedited since.
    """
    with atomic_write(Output(Path(path), TABLE)) as (file,):
        dump_table(table, file, Path(path))


def dump_table(table: Table, file: IO[bytes], path: Path) -> None:
    """As `write_table`, to an open file that will be named `path`."""
    writer = writer_for(path)
    with open_compressed(file, path) as stream:
        writer(table, stream)


def open_compressed(file: IO[bytes], path: Path) -> AbstractContextManager[IO[bytes]]:
    """A stream into the open `file`, which compresses as the suffix of `path` says."""
    compressor = _COMPRESSORS.get(path.suffix.lower())
    return cast(IO[bytes], compressor(file, "wb")) if compressor else nullcontext(file)


def writer_for(path: Path) -> Writer:
    """What writes the format that the name of `path` promises. Refuses a suffix that has none."""
    suffix, compression = _suffixes(path)
    if suffix not in _WRITERS or (compression and suffix in _SELF_COMPRESSED):
        raise InputError(
            f"Cannot write a table as {suffix + compression!r}. End the name in one of {', '.join(_WRITERS)}."
        )
    return _WRITERS[suffix]


def require_csv_name(path: Path) -> None:
    """Refuse to write CSV under a name that promises another format."""
    suffix = _suffixes(path)[0]
    if suffix != ".csv" and suffix in (*_WRITERS, *_FOREIGN_SUFFIXES):
        raise InputError(f"Cannot write {path}: it would hold CSV. End the name in .csv or .csv.gz.")


def _suffixes(path: Path) -> tuple[str, str]:
    """The suffix of the format, and that of the compression or "", as in (".csv", ".gz")."""
    last = path.suffix.lower()
    return (Path(path.stem).suffix.lower(), last) if last in _COMPRESSORS else (last, "")


def _side_columns(table: Table) -> list[pl.Series]:
    """The columns to write beside the features. Labels that came as `y` become a column `label`."""
    features = {*table.names, *table.categories}
    columns = [table.side_column(name) for name in table.side_names if name not in features]
    if table.y is not None and table.label is None:
        columns = [column for column in columns if column.name != "label"] + [pl.Series("label", table.y)]
    return columns


def _in_input_order(table: Table, names: Iterable[str]) -> list[str]:
    """Columns in the input's order, and any new ones last."""
    place = {name: at for at, name in enumerate(table.columns)}
    return sorted(names, key=lambda name: place.get(name, len(place)))


def _frame(table: Table, rows: slice, *, for_text: bool) -> pl.DataFrame:
    """Some rows with all their columns. For text, float32 is widened, to read back as the same number."""
    X = table.X[rows]
    if for_text and X.dtype == np.float32:
        X = X.astype(np.float64)
    columns = {column.name: column for column in to_frame(X, table.names, table.categories).fill_nan(None)}
    columns |= {column.name: column[rows] for column in _side_columns(table)}
    return pl.DataFrame([columns[name] for name in _in_input_order(table, columns)])


def _write_delimited(table: Table, file: IO[bytes], separator: str) -> None:
    if table.X.dtype == np.uint8 and not table.categories:
        _write_binary_features(table, file, separator)
        return
    # A table with no rows still gets its header.
    for rows in list(blocks(*table.X.shape)) or [slice(0)]:
        frame = _frame(table, rows, for_text=True)
        file.write(frame.write_csv(separator=separator, include_header=not rows.start).encode())


def _write_binary_features(table: Table, file: IO[bytes], separator: str) -> None:
    """0/1 cells go straight to bytes: through a frame, a wide table would take minutes."""
    needs_quotes = re.compile(f'[{separator}"\r\n]')

    def quoted(cell: str | None) -> bytes:
        text = cell or ""
        return ('"' + text.replace('"', '""') + '"' if needs_quotes.search(text) else text).encode()

    def write_line(cells: list[bytes]) -> None:
        file.write(separator.encode().join(cells) + b"\n")

    side = {column.name: to_text(column).to_list() for column in _side_columns(table)}
    before = list(takewhile(side.__contains__, _in_input_order(table, [*table.names, *side])))
    after = [name for name in side if name not in before]
    write_line([quoted(name) for name in (*before, *table.names, *after)])
    for rows in blocks(*table.X.shape):
        # Each cell and its separator, as the two bytes of a little-endian 16-bit number.
        pairs = to_dense(table.X[rows], "<u2") + np.uint16(ord("0") + 256 * ord(separator))
        for row, cells in enumerate(pairs, rows.start):
            left = [quoted(side[name][row]) for name in before]
            right = [quoted(side[name][row]) for name in after]
            write_line([*left, cells.tobytes()[:-1], *right])


def _write_parquet(table: Table, file: IO[bytes]) -> None:
    _frame(table, slice(None), for_text=False).write_parquet(file)


def _write_json_lines(table: Table, file: IO[bytes]) -> None:
    if table.implicit_zeros and table.named and table.X.dtype == np.uint8 and not table.categories:
        names = pl.Series(table.names).gather(table.X.indices).to_list()
        lists = [names[start:stop] for start, stop in pairwise(table.X.indptr)]
        frame = pl.DataFrame([*_side_columns(table), pl.Series("features", lists, pl.List(pl.String))])
        file.write(frame.write_ndjson().encode())
        return
    for rows in blocks(*table.X.shape):
        # JSON has no infinity, and Polars would write null. A column that has one goes as text.
        columns = [
            column.cast(pl.String) if column.dtype.is_float() and column.is_infinite().any() else column
            for column in _frame(table, rows, for_text=True)
        ]
        file.write(pl.DataFrame(columns).write_ndjson().encode())


def _write_npz(table: Table, file: IO[bytes]) -> None:
    indicators = dict.fromkeys(
        indicator(column, value) for column, values in table.categories.items() for value in values
    )
    numeric = table.keep(tuple(name for name in table.names if name not in indicators))
    text = table.keep(tuple(indicators))
    frame = pl.DataFrame(
        [*to_frame(text.X, text.names, text.categories), *map(to_text, _side_columns(table))]
    )
    raw = RawTable.of_matrix(table.source, numeric.X, numeric.names, frame)
    columns = tuple(_in_input_order(table, raw.columns))
    write_npz(
        replace(raw, columns=columns, named=table.named, implicit_zeros=table.implicit_zeros), table.y, file
    )


_WRITERS: dict[str, Writer] = {
    ".csv": partial(_write_delimited, separator=","),
    ".tsv": partial(_write_delimited, separator="\t"),
    ".parquet": _write_parquet,
    ".npz": _write_npz,
    ".jsonl": _write_json_lines,
    ".svm": write_svmlight,
    ".svmlight": write_svmlight,
    ".libsvm": write_svmlight,
}
