"""A result's folder: writing result.json with its report.html, and reading it back with its type checked."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from redan.core.errors import InputError
from redan.core.output_kinds import result_outputs
from redan.core.outputs import atomic_write
from redan.report.commands import NO_INPUTS, path_of
from redan.report.document import Document

FORMAT = 1
RecordT = TypeVar("RecordT")
# Building a validator takes milliseconds, so each is built on first use, and once.
_adapter: Callable[[object], TypeAdapter[object]] = cache(TypeAdapter)


def save(folder: str | os.PathLike[str], record: Mapping[str, object], document: Document) -> None:
    """Write both files, or leave the folder as it was."""
    with atomic_write(*result_outputs(folder, str(record["kind"]))) as (page_file, record_file):
        dump(page_file, record_file, record, document)


def dump(page_file: BinaryIO, record_file: BinaryIO, record: object, document: Document) -> None:
    """As `save`, to open files: for a caller that has further outputs in the same `atomic_write`."""
    from redan.report.html import page

    record_file.write(json.dumps(record, indent=1, allow_nan=False).encode() + b"\n")
    page_file.write(page(document).encode())


def read(path: Path) -> dict[str, object]:
    """A result's JSON, with its format checked. Its "kind" shows the type for `validate_record`."""
    with read_errors(path):
        stored = validate_record(parse_json(path.read_bytes(), path), dict[str, object], path)
    for key in ("format", "kind"):
        if key not in stored:
            raise damage_error(path, f"{key}: Field required")
    if stored["format"] != FORMAT:
        raise InputError(f"{path} has format {stored['format']!r}, not {FORMAT}. Upgrade Redan.")
    match {"inputs": NO_INPUTS} | stored:
        case {"inputs": dict(inputs), "rules": {"source": str(title)}} if "rules" not in inputs:
            stored["inputs"] = inputs | {"rules": _rules_argument(title)}
    return stored


def _rules_argument(title: str) -> str | None:
    """What --rules was given. Up to release 0.2.0, a result kept only the title of its rules."""
    if title.startswith("no rules ("):
        return None
    if title.startswith("the ") and title.endswith(" preset"):
        return title.split()[1]
    return "RULES" if title == "the rules" else path_of(title)


def parse_json(content: bytes, path: Path) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damage_error(path, f"it is not JSON: {error}") from error


def validate_record(stored: object, record_type: type[RecordT], path: Path) -> RecordT:
    """`stored` itself, further keys included, if it has this type. If not, the file at `path` is damaged."""
    with _faults_as_damage(path):
        _adapter(record_type).validate_python(stored, strict=True)
    return cast(RecordT, stored)


def parse_record(content: bytes, record_type: type[RecordT], path: Path) -> RecordT:
    """Those keys of the JSON `content` that this type has. The others are passed over."""
    with _faults_as_damage(path):
        return cast(RecordT, _adapter(record_type).validate_json(content, strict=True))


@contextmanager
def _faults_as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "its contents"
        raise damage_error(path, f"{key}: {fault['msg']}") from error


def damage_error(path: Path, fault: str) -> InputError:
    return InputError(f"{path} is damaged ({fault}). Repeat the run.")


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    """Report a file that cannot be read as bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the --out folder of a run.") from error
