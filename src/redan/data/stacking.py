"""Several sheets as one: the chunks of a file, or the files of a folder."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from redan.core import limits
from redan.core.arrays import Matrix, take_columns
from redan.core.spool import join_rows
from redan.data.cells import is_number, to_text
from redan.data.raw_table import RawTable, positions


def stack(source: str, sheets: Iterable[RawTable]) -> RawTable:
    """Put sheets one under another, matching columns by name. Their blocks are used up.

    A column that one lacks is missing there, or 0 if all are open-ended.
    """
    parts, pile = _gather(source, sheets)
    if len(parts) < 2:
        return parts[0] if parts else RawTable.of_frame(source, pl.DataFrame())
    columns = _union(part.columns for part in parts)
    limits.COLUMNS.check(len(columns), source)
    open_ended = all(part.open_ended for part in parts)
    names = _union(part.block_names for part in parts)
    if open_ended:
        loose = {name for part in parts for name in part.frame.columns}
    else:
        loose = set(names) - set.intersection(*map(set, {part.block_names for part in parts}))
    names = tuple(name for name in names if name not in loose)
    parts = [part.spill(loose) for part in parts]
    if pile is None or pile.shape[1] != len(names):
        pile = join_rows([_arranged(part, names) for part in parts])
    starts = np.cumsum([0, *(len(part) + sum(part.skipped.values()) for part in parts)]).tolist()
    placed = list(zip(starts, parts, strict=False))
    return RawTable(
        source,
        columns,
        pile,
        names,
        _join_frames(parts),
        rows=np.concatenate([part.rows + start for start, part in placed]),
        lines=np.concatenate([part.lines for part in parts]),
        files=tuple(
            (start + at, name) for start, part in placed for at, name in part.files or [(0, part.source)]
        ),
        named=all(part.named for part in parts),
        open_ended=open_ended,
        dtypes=_common_dtypes(parts),
        parsed=any(part.parsed for part in parts),
        notes=_union(part.notes for part in parts),
        skipped=dict(sum((Counter(part.skipped) for part in parts), Counter[str]())),
    )


def _gather(source: str, sheets: Iterable[RawTable]) -> tuple[list[RawTable], Any]:
    """The sheets, and all their blocks as one array if they are dense and alike.

    That array grows in place as they arrive, so the rows are never held twice.
    """
    parts: list[RawTable] = []
    pile: Any = None
    piled = cells = 0
    for sheet in sheets:
        dense = not sparse.issparse(sheet.block)
        cells += len(sheet) * (sheet.frame.width + dense * sheet.block.shape[1])
        limits.DENSE_CELLS.check(cells, source)
        if dense and piled == len(parts) and (not parts or sheet.block_names == parts[0].block_names):
            pile = _grown(pile, sheet.block, ours=piled > 1) if parts else sheet.block
            piled += 1
            sheet = replace(sheet, block=None)
        parts.append(sheet)
    start = 0
    for at, part in enumerate(parts[:piled]):
        parts[at] = replace(part, block=pile[start : start + len(part)])
        start += len(part)
    return parts, pile if piled == len(parts) else None


def _grown(pile: np.ndarray, block: np.ndarray, ours: bool) -> np.ndarray:
    height = len(pile)
    pile = pile.astype(np.result_type(pile, block), order="C", copy=not ours)
    # NumPy would zero a writable array's new rows while holding the lock that the parser's thread needs.
    pile.flags.writeable = False
    pile.resize((height + len(block), block.shape[1]), refcheck=False)
    pile.flags.writeable = True
    pile[height:] = block
    return pile


def _arranged(sheet: RawTable, names: tuple[str, ...]) -> Matrix:
    if sheet.block_names == names:
        return sheet.block
    return take_columns(sheet.block, np.array(positions(sheet.block_names, names), np.int64))


def _join_frames(parts: list[RawTable]) -> pl.DataFrame:
    kinds: dict[str, set[pl.DataType]] = {}
    for part in parts:
        for name, dtype in part.frame.schema.items():
            kinds.setdefault(name, set()).add(dtype)
    if not kinds:
        return pl.DataFrame()
    mixed = {name for name, seen in kinds.items() if len(seen) > 1 and not all(map(is_number, seen))}
    frames = [
        pl.DataFrame(
            [to_text(column) if column.name in mixed else column for column in part.frame]
            or [pl.repeat(None, len(part), eager=True).alias(next(iter(kinds)))]
        )
        for part in parts
    ]
    return pl.concat(frames, how="diagonal_relaxed")


def _common_dtypes(parts: list[RawTable]) -> dict[str, np.dtype[Any]]:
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
    return tuple(dict.fromkeys(name for group in dict.fromkeys(groups) for name in group))
