"""Tables from files."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from redan.data.assemble import assemble
from redan.data.delimited import read_delimited
from redan.data.dialect import sniff
from redan.data.labels import Labels
from redan.data.sheet import Sheet, stack
from redan.data.streams import chunks
from redan.data.table import Table


def read_table(
    paths: Path | Sequence[Path],
    labels: Labels = Labels(),
    *,
    need_labels: bool = True,
    index_base: int | None = None,
) -> Table:
    given = [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]
    sheet = stack(str(given[0]), map(_read, given))
    return assemble(sheet, labels, need_labels=need_labels, from_file=True)


def _read(path: Path) -> Sheet:
    text = chunks(path)
    start = next(text, b"")
    return stack(str(path), read_delimited(str(path), chain([start], text), sniff(start, str(path))))
