"""Frames with nested columns, and lists of feature strings such as DREBIN's."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Matrix
from redan.core.errors import InputError
from redan.data.cells import canonical_csr, is_number, narrowed, to_text
from redan.data.labels import is_plain
from redan.data.raw_table import RawTable, clean_names, stands_apart
from redan.data.streams import chunks, decode

# The DREBIN set's list of its malware, which lies beside its folder of feature lists.
FAMILIES = "sha256_family.csv"
_FEATURE_LINES = re.compile(rb"\s*(?:[\w-]+::[^\n]*\n\s*)+")


def is_feature_list(start: bytes) -> bool:
    """Whether the first lines are all like `permission::android.permission.SEND_SMS`."""
    return _FEATURE_LINES.fullmatch(b"\n".join(start[: 2**24].split(b"\n", 4)[:4]) + b"\n") is not None and (
        b"\n" in start[: 2**12]
    )


def read_feature_lists(source: str, paths: Sequence[Path], families: Path | None) -> RawTable:
    """One row for each file. Labels come from the list of malware if there is one, or from folder names."""
    column: dict[bytes, int] = {}
    rows = []
    for path in paths:
        found = {
            column.setdefault(feature, len(column))
            for chunk in chunks(path)
            for line in chunk.split(b"\n")
            if (feature := line.strip())
        }
        rows.append(np.fromiter(found, np.int32, len(found)))
        limits.COLUMNS.check(len(column), source)
    names = pl.Series([decode(feature) for feature in column], dtype=pl.String)
    X, distinct = one_hot(names.gather(np.concatenate(rows)), np.array([len(row) for row in rows]), source)
    frame = pl.DataFrame({"file": [path.name for path in paths]})
    folders = pl.Series("label", [path.absolute().parent.name for path in paths])
    notes: tuple[str, ...] = ()
    if families is not None:
        listed = {
            decode(line).split(",")[0].strip('" \r').lower()
            for line in b"".join(chunks(families)).split(b"\n")
        }
        malicious = [path.name.partition(".")[0].lower() in listed for path in paths]
        if not any(malicious):
            raise InputError(
                f"{families} names none of the files in {source}. Give the list that belongs to them."
            )
        frame = frame.with_columns(label=pl.Series(np.where(malicious, "malicious", "benign")))
        notes = (f"The apps listed in {families} are malicious, and the others benign.",)
    elif folders.n_unique() > 1 or is_plain(folders):
        frame = frame.with_columns(folders)
        notes = ("Each app's label is the name of its folder.",)
    return replace(RawTable.of_matrix(source, X, distinct, frame), open_ended=True, notes=notes)


def one_hot(features: pl.Series, lengths: np.ndarray, source: str) -> tuple[Matrix, list[str]]:
    """The 0/1 matrix of rows that hold `lengths` of these strings each, and its sorted column names."""
    names = features.unique().sort()
    limits.COLUMNS.check(len(names), source)
    codes = features.cast(pl.Enum(names)).to_physical().to_numpy().astype(np.int32)
    X = sparse.csr_array(
        (np.ones(len(codes), bool), codes, np.r_[0, np.cumsum(lengths)]), (len(lengths), len(names))
    )
    return narrowed(canonical_csr(X)), names.to_list()


def flattened(source: str, frame: pl.DataFrame) -> RawTable:
    """Structs become dotted columns, vectors numbered columns, and lists of strings 0/1 features."""
    flat: list[pl.Series] = []
    lists: list[pl.Series] = []
    pending = frame.get_columns()[::-1]
    while pending:
        column = pending.pop()
        if isinstance(column.dtype, pl.Array):
            column = column.arr.to_list()
        if isinstance(column.dtype, pl.Struct):
            pending += [field.alias(f"{column.name}.{field.name}") for field in column.struct.unnest()][::-1]
        elif not isinstance(column.dtype, pl.List):
            flat.append(column)
        elif stands_apart(column.name) or column.name == "tunnel_parents" or column.dtype.inner.is_nested():
            flat.append(to_text(column))
        elif is_number(inner := column.dtype.inner) and inner != pl.Null:  # type: ignore[arg-type]
            flat += _vector(column, source)
        else:
            lists.append(column)
    names = clean_names([column.name for column in flat])
    sheet = RawTable.of_frame(
        source, pl.DataFrame([c.alias(name) for c, name in zip(flat, names, strict=True)])
    )
    return _with_lists(sheet, lists) if lists else sheet


def _vector(column: pl.Series, source: str) -> list[pl.Series]:
    lengths = column.list.len().fill_null(0)
    if lengths.n_unique() > 1:
        raise InputError(
            f"{source}: the lists of numbers in {column.name!r} differ in length. "
            "Give every row the same number, or list features by name."
        )
    limits.COLUMNS.check(lengths[0] if len(column) else 0, source)
    prefix = "f" if column.name in ("features", "x", "X") else f"{column.name}."
    cells = (
        column.explode().to_numpy().reshape(len(column), -1)
        if len(column) and lengths[0]
        else np.empty((0, 0))
    )
    return [pl.Series(f"{prefix}{at}", values) for at, values in enumerate(cells.T)]


def _with_lists(sheet: RawTable, lists: list[pl.Series]) -> RawTable:
    """A column called `features` holds whole names; any other is the family of its strings."""
    pieces, names = [], []
    for column in lists:
        present = column.cast(pl.List(pl.String)).list.drop_nulls()
        lengths = present.list.len().fill_null(0).to_numpy().astype(np.int64)
        strings = present.explode().drop_nulls().str.strip_chars()
        if column.name.casefold() != "features":
            strings = f"{column.name}::" + strings
        X, distinct = one_hot(strings, lengths, sheet.source)
        pieces.append(X)
        names += distinct
    if twice := set(names) & set(sheet.columns):
        raise InputError(f"{sheet.source} has {min(twice)!r} both as a column and in a list. Rename one.")
    X = sparse.hstack(
        [*([sparse.csr_array(sheet.block)] if sheet.block_names else []), *pieces], format="csr"
    )
    whole = RawTable.of_matrix(sheet.source, X, [*sheet.block_names, *names], sheet.frame)
    return replace(whole, open_ended=True, dtypes=sheet.dtypes)
