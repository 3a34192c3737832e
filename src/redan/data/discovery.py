"""Finding the data files among the files and folders that the user names."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from redan.core.errors import InputError, listing
from redan.data.formats import drebin
from redan.data.streams import chunks, read_errors

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz", ".zip"}
_TABLE_SUFFIXES = JSON_SUFFIXES.union(
    {".csv", ".tsv", ".tab", ".parquet", ".pq", ".npz", ".svm", ".svmlight", ".libsvm"},
    {".npy", ".arff", ".xlsx", ".binetflow", ".log", ".labeled"},
)
_DATA_SUFFIXES = _TABLE_SUFFIXES | {".txt", ".data", ".dat", ""}
# A folder with both of these holds an audit's result, which may have been written among the data.
_RESULT_FILES = ("result.json", "rows.jsonl")
_DOCUMENT_PREFIXES = ("readme", "license", "licence", "notice", "changelog")
_HIDDEN_PREFIXES = (".", "__MACOSX", "_SUCCESS", "~$")


@dataclass(frozen=True)
class DataFiles:
    """The files that make up one table."""

    # What the user named.
    paths: list[Path]
    # The files to read, a folder's in order of name.
    files: list[Path]
    # The files in a folder that are not data.
    ignored: list[Path]

    @classmethod
    def of(cls, paths: Paths) -> Self:
        """The files that these files and folders come to."""
        given = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
        files: list[Path] = []
        ignored: list[Path] = []
        for path in given:
            if not os.path.isdir(path):
                files.append(path)
                continue
            with read_errors(path):
                inside = sorted(_walk(path))
            if not (data := _data_among(inside)):
                raise InputError(
                    f"{path} holds no data files. Give a folder of CSV, Parquet or other tables."
                )
            files += data
            ignored += sorted(set(inside) - set(data))
        return cls(given, files, ignored)

    @property
    def source(self) -> str:
        """What to call them in messages."""
        others = len(self.paths) - 1
        return f"{self.paths[0]} and {others} more" if others else str(self.paths[0])

    @property
    def can_be_reread(self) -> bool:
        """False if any of them is a pipe."""
        return all(map(os.path.isfile, self.files))

    def feature_lists(self) -> list[Path]:
        """The files, if each is one app's DREBIN list, judged by the first that is not empty. Else none."""
        apps = [file for file in self.files if file.name != drebin.FAMILIES_FILE]
        if any(format_suffix(file) in _TABLE_SUFFIXES for file in apps):
            return []
        # A pipe is never tried, since it can be read only once.
        starts = (next(chunks(file), b"") for file in apps if os.path.isfile(file))
        return apps if drebin.is_feature_list(next(filter(bytes.strip, starts), b"")) else []

    def families_file(self) -> Path | None:
        """DREBIN's list of its malware, if it is among the files or lies beside them."""
        among = [file for file in self.files if file.name == drebin.FAMILIES_FILE]
        beside = [path.absolute().parent / drebin.FAMILIES_FILE for path in self.paths]
        return next(iter([*among, *filter(Path.is_file, beside)]), None)

    def notes(self) -> list[str]:
        """Sentences for the user about the files that are read, and those that are not."""
        notes = []
        names = [file.name for file in self.files if file.name != drebin.FAMILIES_FILE]
        if len(names) > 1:
            notes.append(f"Read {len(names):,} files as one table: {listing(names, 3)}.")
        if self.ignored:
            notes.append(f"Passed over, as not data: {listing((file.name for file in self.ignored), 3)}.")
        return notes


def format_suffix(path: Path) -> str:
    """The suffix of a file's name in lower case, apart from any that stands for compression."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED_SUFFIXES else path).suffix.lower()


def _data_among(files: list[Path]) -> list[Path]:
    data = [
        file
        for file in files
        if format_suffix(file) in _DATA_SUFFIXES and not file.name.lower().startswith(_DOCUMENT_PREFIXES)
    ]
    audits = set.intersection(
        *({file.parent for file in data if file.name == name} for name in _RESULT_FILES)
    )
    data = [file for file in data if not (file.name in _RESULT_FILES and file.parent in audits)]
    # A folder of Zeek's logs holds many kinds, and only one has connections.
    if any(file.name.startswith("conn.") for file in data):
        data = [file for file in data if file.name.startswith("conn.") or format_suffix(file) != ".log"]
    return data


def _walk(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(_HIDDEN_PREFIXES):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(Path(entry.path))
            elif entry.is_file():
                yield Path(entry.path)
