"""DREBIN's feature lists: one file for each app, with one `family::feature` on each line."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from redan.core import limits
from redan.core.errors import InputError
from redan.data.formats.nested import multi_hot
from redan.data.labels import is_plain
from redan.data.raw_table import RawTable
from redan.data.streams import chunks, decode

# The DREBIN set's list of its malware, which lies beside its folder of feature lists.
FAMILIES_FILE = "sha256_family.csv"
_FEATURE_LINES = re.compile(rb"\s*(?:[\w-]+::[^\n]*\n\s*)+")
# A file is judged by this many lines, of which the first must end within this many bytes.
_SNIFFED_LINES = 4
_MAX_FIRST_LINE = 4096


def is_feature_list(start: bytes) -> bool:
    """Whether the first lines are all like `permission::android.permission.SEND_SMS`."""
    if b"\n" not in start[:_MAX_FIRST_LINE]:
        return False
    lines = start.split(b"\n", _SNIFFED_LINES)[:_SNIFFED_LINES]
    return _FEATURE_LINES.fullmatch(b"\n".join(lines) + b"\n") is not None


def read_feature_lists(source: str, paths: Sequence[Path], families: Path | None) -> RawTable:
    """One row for each file. Labels come from the list `families` if there is one, or from folder names."""
    number_of: dict[bytes, int] = {}
    rows = []
    for path in paths:
        lines = (line.strip() for chunk in chunks(path) for line in chunk.split(b"\n"))
        numbers = {number_of.setdefault(line, len(number_of)) for line in lines if line}
        rows.append(np.fromiter(numbers, np.int32, len(numbers)))
        limits.COLUMNS.check(len(number_of), source)
    features = pl.Series([decode(feature) for feature in number_of], dtype=pl.String)
    X, names = multi_hot(features.gather(np.concatenate(rows)), np.array([len(row) for row in rows]), source)

    frame = pl.DataFrame({"file": [path.name for path in paths]})
    folders = pl.Series("label", [path.absolute().parent.name for path in paths])
    notes: tuple[str, ...] = ()
    if families is not None:
        frame = frame.with_columns(label=_labels_from(families, paths, source))
        notes = (f"The apps listed in {families} are malicious, and the others benign.",)
    elif folders.n_unique() > 1 or is_plain(folders):
        frame = frame.with_columns(folders)
        notes = ("Each app's label is the name of its folder.",)
    return replace(RawTable.of_matrix(source, X, names, frame), implicit_zeros=True, notes=notes)


def _labels_from(families: Path, paths: Sequence[Path], source: str) -> pl.Series:
    lines = decode(b"".join(chunks(families))).lower().split("\n")
    rows = [[cell.strip('" \r') for cell in re.split("[,;\t]", line)] for line in lines]
    column = rows[0].index("sha256") if "sha256" in rows[0] else 0
    hashes = {row[column] for row in rows if column < len(row)}
    malicious = [path.name.partition(".")[0].lower() in hashes for path in paths]
    if not any(malicious):
        raise InputError(
            f"{families} names none of the files in {source}. Give the list that belongs to them."
        )
    return pl.Series(np.where(malicious, "malicious", "benign"))
