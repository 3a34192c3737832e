"""Concatenating raw tables by rows: the parts of a file, or the files of a folder."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Matrix, take_columns
from redan.core.spool import join_rows
from redan.data.cells import is_number, to_text
from redan.data.raw_table import RawTable, positions


def stack(source: str, raw_tables: Iterable[RawTable]) -> RawTable:
    """Put raw tables one under another, matching their columns by name.

    A column that one of them lacks is missing in its rows, or 0 if all are open-ended. A column that is in
    the block of some and the frame of others ends in the frame.
    """
    parts, block = _collect(source, raw_tables)
    if len(parts) < 2:
        return parts[0] if parts else RawTable.of_frame(source, pl.DataFrame())
    columns = _union(part.columns for part in parts)
    limits.COLUMNS.check(len(columns), source)
    implicit_zeros = all(part.implicit_zeros for part in parts)
    block_names = _union(part.block_names for part in parts)
    if implicit_zeros:
        to_frame = {name for part in parts for name in part.frame.columns}
    else:
        to_frame = set(block_names) - set.intersection(*map(set, {part.block_names for part in parts}))
    block_names = tuple(name for name in block_names if name not in to_frame)
    parts = [part.spill(to_frame) for part in parts]
    if block is None or block.shape[1] != len(block_names):
        block = join_rows([_block_in_order(part, block_names) for part in parts])
    starts = list(accumulate((part.span for part in parts[:-1]), initial=0))
    index_bases = [part.index_bases for part in parts if part.index_bases is not None]
    return RawTable(
        source=source,
        columns=columns,
        block=block,
        block_names=block_names,
        frame=_concat_frames(parts),
        rows=np.concatenate([part.rows + start for start, part in zip(starts, parts, strict=True)]),
        lines=np.concatenate([part.lines for part in parts]),
        files=tuple(
            (start + at, name)
            for start, part in zip(starts, parts, strict=True)
            for at, name in part.files or [(0, part.source)]
        ),
        index_bases=frozenset.intersection(*index_bases) if index_bases else None,
        named=all(part.named for part in parts),
        implicit_zeros=implicit_zeros,
        lost_repeats=any(part.lost_repeats for part in parts),
        dtypes=_common_dtypes(parts),
        parsed=any(part.parsed for part in parts),
        from_csv=any(part.from_csv for part in parts),
        notes=_union(part.notes for part in parts),
        skipped=dict(sum((Counter(part.skipped) for part in parts), Counter[str]())),
    )


def _collect(source: str, raw_tables: Iterable[RawTable]) -> tuple[list[RawTable], np.ndarray | None]:
    """The raw tables, and all their blocks as one array if they are dense and have the same columns.

    That array grows in place as they arrive, and each block is let go, so the rows are never held twice.
    """
    parts: list[RawTable] = []
    joined = np.empty((0, 0))
    # How many of the first parts have their block in `joined`.
    count = 0
    dense_cells = 0
    for raw in raw_tables:
        is_dense = not sparse.issparse(raw.block)
        dense_cells += len(raw) * (len(raw.columns) if is_dense else raw.frame.width)
        limits.DENSE_CELLS.check(dense_cells, source)
        fits = is_dense and (not parts or raw.block_names == parts[0].block_names)
        if fits and count == len(parts):
            joined = _append_rows(joined, raw.block, in_place=count > 1) if parts else raw.block
            count += 1
            raw = replace(raw, block=None)
        parts.append(raw)
    start = 0
    for at, part in enumerate(parts[:count]):
        parts[at] = replace(part, block=joined[start : start + len(part)])
        start += len(part)
    return parts, joined if count == len(parts) else None


def _append_rows(array: np.ndarray, rows: np.ndarray, *, in_place: bool) -> np.ndarray:
    height = len(array)
    array = array.astype(np.result_type(array, rows), order="C", copy=not in_place)
    # NumPy zeroes the new rows of a writable array, which are about to be overwritten.
    array.flags.writeable = False
    array.resize((height + len(rows), rows.shape[1]), refcheck=False)
    array.flags.writeable = True
    array[height:] = rows
    return array


def _block_in_order(raw: RawTable, names: tuple[str, ...]) -> Matrix:
    if raw.block_names == names:
        return raw.block
    return take_columns(raw.block, np.array(positions(raw.block_names, names), np.int64))


def _concat_frames(parts: list[RawTable]) -> pl.DataFrame:
    """The parts' frames as one. A column that is numbers in one and text in another becomes text."""
    dtypes: dict[str, set[pl.DataType]] = {}
    for part in parts:
        for name, dtype in part.frame.schema.items():
            dtypes.setdefault(name, set()).add(dtype)
    if not dtypes:
        return pl.DataFrame()
    mixed = {name for name, seen in dtypes.items() if len(seen) > 1 and not all(map(is_number, seen))}
    frames = []
    for part in parts:
        columns = [to_text(column) if column.name in mixed else column for column in part.frame]
        # A frame with no columns has no height, so it gets one of nulls.
        frames.append(pl.DataFrame(columns or [pl.repeat(None, len(part), eager=True).alias(min(dtypes))]))
    joined = pl.concat(frames, how="diagonal_relaxed")
    return pl.DataFrame([joined[name] for name in dtypes])


def _common_dtypes(parts: list[RawTable]) -> dict[str, np.dtype]:
    """The type of each column once the parts are concatenated. Parsed text states none."""
    if any(part.parsed for part in parts):
        return {}
    common = dict(parts[0].dtypes)
    for part in parts[1:]:
        if part.dtypes != common:
            for name, dtype in part.dtypes.items():
                common[name] = np.promote_types(common.get(name, dtype), dtype)
    return common


def _union(groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Every item once, in order of first appearance."""
    return tuple(dict.fromkeys(item for group in dict.fromkeys(groups) for item in group))
