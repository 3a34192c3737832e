"""Files of any size as one table, of which only a chunk is in memory at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, tee
from pathlib import Path

import numpy as np

from redan.core.arrays import stored
from redan.core.progress import Progress, silent
from redan.core.spool import Spool
from redan.data.assemble import assemble
from redan.data.formats.delimited import Typing
from redan.data.labels import AUTOMATIC, Labels
from redan.data.raw_table import RawTable
from redan.data.reading import Input, alike, read_parts, read_sheet
from redan.data.stacking import stack
from redan.data.table import Table

# Small parts, such as the files of a folder, are joined until a chunk has this many cells.
CHUNK_CELLS = 2**20


def stream_table(
    paths: Path | Sequence[Path],
    labels: Labels = AUTOMATIC,
    *,
    need_labels: bool = True,
    index_base: int | None = None,
    progress: Progress = silent,
) -> Table:
    """The table that `read_table` gives, with its rows in `chunks`."""
    given = Input.of(paths, index_base)
    sheets = (
        [read_sheet(paths, index_base)] if given.apps else given.settled(partial(_Sheets, given, progress))
    )
    return assemble(sheets, labels, need_labels=need_labels, from_file=True, progress=progress)


class _Sheets:
    """The input in chunks, each with the columns and types that it would have in the whole sheet."""

    def __init__(self, given: Input, progress: Progress, typing: Typing) -> None:
        self.given, self.lined = given, False
        # Each part, after the number of its file, and how many parts each chunk takes.
        self.parts, self.sizes = Spool[tuple[int, RawTable]](share=4), list[int]()
        # For each file: the position of its first row, its name, and the columns that it spells otherwise.
        self.files: list[tuple[int, str]] = []
        self.spellings: dict[int, dict[str, str]] = {}
        whole = None
        ours, theirs = tee(form for form in self._read(progress, typing) if len(form) or form.skipped)
        for own, form in zip(ours, alike(theirs), strict=True):
            whole, pairs = _form(whole, form), zip(own.columns, form.columns, strict=True)
            self.spellings[len(self.files) - 1] = {old: new for old, new in pairs if old != new}
        whole = stack(given.source, []) if whole is None else whole
        self.form = replace(whole.filter(np.zeros(len(whole), bool)), skipped={})
        self.only = (list(self._chunks()) or [self.form]) if len(self) == 1 else None

    def _read(self, progress: Progress, typing: Typing) -> Iterator[RawTable]:
        """Spool each file's parts, and give its form."""
        cells, rows = CHUNK_CELLS, 0
        for file, path in enumerate(self.given.files):
            self.files.append((rows, str(path)))
            form = None
            for part in read_parts(path, typing, streamed=True):
                if cells >= CHUNK_CELLS:
                    self.sizes.append(cells := 0)
                self.parts.append((file, part))
                self.sizes[-1] += 1
                cells += stored(part.block).size + len(part) * part.frame.width
                form, self.lined = _form(form, part), self.lined or bool(part.lines.any())
                rows += len(part) + sum(part.skipped.values())
                if len(self.sizes) > 2:
                    progress("Reading", rows, 0)
            if form is not None:
                yield form

    def __len__(self) -> int:
        return max(1, len(self.sizes))

    def __iter__(self) -> Iterator[RawTable]:
        return iter(self.only or self._chunks())

    def _chunks(self) -> Iterator[RawTable]:
        parts, start, files = iter(self.parts), 0, tuple(self.files)
        for size in self.sizes:
            group = islice(parts, size)
            own = [part.renamed(self.spellings[file]) for file, part in group if file in self.spellings]
            same = len(own) == 1 and _shape(own[0]) == _shape(self.form)
            sheet = own[0] if same else stack(self.given.source, [self.form, *own])
            sheet = replace(sheet, rows=sheet.rows + start, files=files, notes=self.form.notes)
            start += len(sheet) + sum(sheet.skipped.values())
            yield self.given.finished(sheet, self.lined)


def _form(form: RawTable | None, part: RawTable) -> RawTable:
    """A sheet of at most one row, with the columns, types and notes that the two would have together."""
    part = part.filter(np.arange(len(part)) < 1)
    if form is not None and _shape(form) == _shape(part) and len(form) and {*part.notes} <= {*form.notes}:
        return form
    both = part if form is None else stack(part.source, [form, part])
    return both.filter(np.arange(len(both)) < 1)


def _shape(sheet: RawTable) -> tuple[object, ...]:
    kinds = sheet.block.dtype, type(sheet.block), list(sheet.frame.schema.items())
    return sheet.columns, sheet.block_names, *kinds, sheet.named, sheet.open_ended, sheet.dtypes, sheet.parsed
