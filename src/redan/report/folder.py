"""A result's folder: result.json, and the report.html that is made from it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from redan.core.errors import InputError
from redan.core.output_kinds import result_outputs
from redan.core.outputs import replacing
from redan.report.document import Document

FORMAT = 1
Record = dict[str, Any]


def save(folder: str | os.PathLike[str], record: Record, document: Document) -> None:
    """Write both files, or leave the folder as it was."""
    with replacing(*result_outputs(folder, record["kind"])) as (page_file, record_file):
        dump(page_file, record_file, record, document)


def dump(page_file: BinaryIO, record_file: BinaryIO, record: Record, document: Document) -> None:
    """As `save`, to open files: for a caller that has further outputs in the same `replacing`."""
    from redan.report.html import page

    record_file.write(json.dumps(record, indent=1, allow_nan=False).encode() + b"\n")
    page_file.write(page(document).encode())


def read(path: Path) -> Record:
    """The record in a result's JSON file."""
    with reading(path):
        record: Record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            raise InputError(f"{path} has format {record['format']!r}, not {FORMAT}. Upgrade Redan.")
    return record


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Whatever a missing or damaged result makes its reader raise becomes one message."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Give the --out folder of a run."
        ) from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Repeat the run.") from error
