"""Tables from files: which files, in what format, and whether they belong together."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self, TypeVar

from redan.core import limits
from redan.core.errors import InputError, listing
from redan.data.assemble import assemble
from redan.data.flows import cicflowmeter, zeek
from redan.data.flows.layouts import in_own_spelling, recognise
from redan.data.formats import jsonlines, nested, svmlight
from redan.data.formats.binary import read_binary
from redan.data.formats.delimited import Typing, read_delimited
from redan.data.formats.dialect import sniff
from redan.data.labels import AUTOMATIC, Labels
from redan.data.raw_table import RawTable, stands_apart
from redan.data.stacking import stack
from redan.data.streams import ahead, chunks, reading
from redan.data.table import Table

T = TypeVar("T")
_PACKED = {".gz", ".bz2", ".xz", ".zip"}
_JSON = {".json", ".jsonl", ".ndjson"}
_TABLES = _JSON | {".csv", ".tsv", ".tab", ".parquet", ".pq", ".npz", ".svm", ".svmlight", ".libsvm"}
_TABLES |= {".binetflow", ".log", ".labeled"}
_DATA = _TABLES | {".txt", ".data", ".dat", ""}
_RESULT = ("result.json", "rows.jsonl")
_PAPERWORK = ("readme", "license", "licence", "notice", "changelog")


def read_table(
    paths: Path | Sequence[Path],
    labels: Labels = AUTOMATIC,
    *,
    need_labels: bool = True,
    index_base: int | None = None,
) -> Table:
    """One table from files and folders, whose formats are told by their contents.

    Without `need_labels`, no row is left out for its label, and `y` is None unless every row has a plain one.
    """
    return assemble([read_sheet(paths, index_base)], labels, need_labels=need_labels, from_file=True)


def read_sheet(paths: Path | Sequence[Path], index_base: int | None = None) -> RawTable:
    """The cells of files and folders, before labels and features are chosen."""
    given = Input.of(paths, index_base)
    if given.apps:
        beside = (path.absolute().parent / nested.FAMILIES for path in given.paths)
        families = next(chain(set(given.files) - set(given.apps), filter(Path.is_file, beside)), None)
        sheet = nested.read_feature_lists(given.source, given.apps, families)
    else:
        sheet = given.settled(
            lambda typing: stack(
                given.source, alike(stack(str(path), read_parts(path, typing)) for path in given.files)
            )
        )
    return given.finished(sheet, bool(sheet.lines.any()))


@dataclass(frozen=True)
class Input:
    """What the user named, and the files that it comes to."""

    paths: list[Path]
    index_base: int | None
    files: list[Path]
    # Files in a folder that are not data.
    passed: list[Path]
    # The files again, where each is one app's list of features.
    apps: list[Path]

    @classmethod
    def of(cls, paths: Path | Sequence[Path], index_base: int | None) -> Self:
        given = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
        if not given:
            raise InputError("No data was given. Name a file or a folder.")
        if index_base not in (None, 0, 1):
            raise InputError(f"--index-base is {index_base}. Give 0 or 1.")
        files, passed = _files(given)
        apps = [file for file in files if file.name != nested.FAMILIES]
        return cls(given, index_base, files, passed, apps if _are_feature_lists(apps) else [])

    @property
    def source(self) -> str:
        return str(self.paths[0]) + (f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else "")

    def settled(self, read: Callable[[Typing], T]) -> T:
        """What `read` gives. It runs again if a column that was read as numbers turns out to be text."""
        typing = Typing()
        result = read(typing)
        if not (mixed := typing.mixed()):
            return result
        if not all(map(os.path.isfile, self.files)):
            raise InputError(
                f"{self.source} has numbers and then text in {listing(mixed, 3)}, and a pipe cannot be read "
                "again. Save it as a file."
            )
        del result
        return read(typing)

    def finished(self, sheet: RawTable, lined: bool) -> RawTable:
        """The sheet, with what only all the files together settle. `lined` is whether they are text."""
        sheet, files = replace(sheet, source=self.source), self.apps or self.files
        if sheet.open_ended and not sheet.named and lined:
            sheet = svmlight.rebased(sheet, self.index_base)
        if len(files) > 1:
            names = listing((file.name for file in files), 3)
            sheet = sheet.noting(f"Read {len(files):,} files as one table: {names}.")
        if self.passed:
            sheet = sheet.noting(f"Passed over, as not data: {listing((f.name for f in self.passed), 3)}.")
        return sheet


def files_in(paths: Sequence[Path]) -> tuple[Path, ...]:
    """The files that `read_table` would read, so that a command can keep from writing over one."""
    return tuple(_files(list(paths))[0])


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _PACKED else path).suffix.lower()


def _files(given: list[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, a folder's in order of name, and those in a folder that are not data."""
    files: list[Path] = []
    passed: list[Path] = []
    for path in given:
        if not os.path.isdir(path):
            files.append(path)
            continue
        with reading(path):
            inside = sorted(_walk(path))
        data = [f for f in inside if _suffix(f) in _DATA and not f.name.lower().startswith(_PAPERWORK)]
        # An earlier audit may have written its result among the data.
        runs = set.intersection(*({f.parent for f in data if f.name == name} for name in _RESULT))
        data = [file for file in data if file.name not in _RESULT or file.parent not in runs]
        # A folder of Zeek's logs holds many kinds, and only one has connections.
        if any(file.name.startswith("conn.") for file in data):
            data = [file for file in data if file.name.startswith("conn.") or _suffix(file) != ".log"]
        if not data:
            raise InputError(f"{path} holds no data files. Give a folder of CSV, Parquet or other tables.")
        files += data
        passed += sorted(set(inside) - set(data))
    return files, passed


def _walk(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX", "_SUCCESS")):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(Path(entry.path))
            elif entry.is_file():
                yield Path(entry.path)


def _are_feature_lists(files: list[Path]) -> bool:
    """Judged by the first that is not empty. A pipe is never tried, since it can be read only once."""
    if any(_suffix(file) in _TABLES for file in files):
        return False
    starts = (next(chunks(file), b"") for file in files if os.path.isfile(file))
    return nested.is_feature_list(next(filter(bytes.strip, starts), b""))


def read_parts(path: Path, typing: Typing, streamed: bool = False) -> Iterator[RawTable]:
    """A file's rows, a part at a time. One that is `streamed` is never whole in memory, so may be larger."""
    if (binary := read_binary(path, streamed)) is not None:
        return binary
    source, rest = str(path), chunks(path, limits.DATA_BYTES if streamed else limits.UNPACKED_BYTES)
    start = next(rest, b"")
    text = ahead(chain([start], rest))
    if zeek.is_log(start):
        parts = zeek.read_log(source, text)
    elif jsonlines.is_json(start) or (start and _suffix(path) in _JSON):
        parts = jsonlines.read_json(source, text)
    elif svmlight.is_svmlight(start):
        parts = svmlight.read_svmlight(source, text)
    else:
        parts = read_delimited(source, text, sniff(start, source), typing)
    return (replace(zeek.unglued(part), dtypes={}, parsed=True) for part in ahead(parts))


def alike(sheets: Iterator[RawTable]) -> Iterator[RawTable]:
    """The sheets under the first one's spelling, refusing any with other features."""
    first: tuple[str, tuple[str, ...], tuple[object, ...]] | None = None
    for sheet in sheets:
        if not len(sheet) and not sheet.skipped:
            continue
        sheet = in_own_spelling(sheet)
        layout = recognise(sheet)
        kind = (layout and layout.name, sheet.named, sheet.open_ended)
        if first is None:
            first = sheet.source, sheet.columns, kind
        elif not (sheet.open_ended and kind == first[2]):
            sheet = _respelled(sheet, first[1], flows=kind[0] == "cicflowmeter")
            odd = [name for name in sorted(set(sheet.columns) ^ set(first[1])) if not stands_apart(name)]
            if kind != first[2] or (odd and kind[0] not in ("argus", "zeek")):
                which = f": only one has {listing(odd, 4)}" if odd else ""
                raise InputError(
                    f"{first[0]} and {sheet.source} do not have the same columns{which}. "
                    "Give only files that belong together."
                )
        yield sheet


def _respelled(sheet: RawTable, columns: tuple[str, ...], flows: bool) -> RawTable:
    def key(name: str) -> str:
        return (flows and cicflowmeter.canonical(name)) or name.strip().casefold()

    theirs, own = set(columns), set(sheet.columns)
    free = {key(name): name for name in columns if name not in own}
    return sheet.renamed(
        {name: free.pop(key(name)) for name in sheet.columns if name not in theirs and key(name) in free}
    )
