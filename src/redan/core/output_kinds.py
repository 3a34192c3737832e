"""Every kind of file that Redan writes, and how its contents identify it. Files of release 0.2.0 count."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from redan.core.compression import DAMAGE_ERRORS, decompressor_for
from redan.core.outputs import Output, OutputKind

_HEAD_BYTES = 4096


def starts_with(pattern: bytes) -> Callable[[Path], bool]:
    """A test of whether a file's bytes, once decompressed, start with a regular expression."""
    return lambda path: re.match(pattern, _head(path), re.DOTALL) is not None


def _head(path: Path) -> bytes:
    """The first bytes of a plain file. Empty for anything else, and for what cannot be read."""
    with suppress(OSError, *DAMAGE_ERRORS):
        if path.is_file():
            with path.open("rb") as file:
                decompress = decompressor_for(file.peek())
                return (decompress(file) if decompress else file).read(_HEAD_BYTES)
    return b""


def _is_container(kind: str) -> Callable[[Path], bool]:
    # The JSON header follows its length, in 8 bytes. A protected file has 64 more bytes before that.
    header = rb'\{"__metadata__":\{"redan":"\{\\"format\\": \d+, \\"kind\\": \\"%s\\"' % kind.encode()
    return starts_with(rb"(.{8}|.{72})" + header)


def _is_export(path: Path) -> bool:
    """An ONNX file names its producer. So does a line of a LightGBM file, which LightGBM would not keep.

    XGBoost keeps attributes through further training, so there every root must have the same cover too: that
    of all rows, or in release 0.2.0, which has no attribute, 1.
    """
    if starts_with(rb"\x08.\x12\x05redan|tree\nproducer=redan\n")(path):
        return True
    if not starts_with(rb'\{("|L\x00{7}\x07)learner')(path):
        return False
    content = path.read_bytes()
    covers = set(re.findall(rb'sum_hessian(?:":\[([^,\]]*)|\[\$d#L.{8}(.{4}))', content, re.DOTALL))
    unfitted = covers <= {(b"1E0", b""), (b"", b"\x3f\x80\x00\x00")}
    return len(covers) == 1 and (unfitted or b"redan_training_rows" in content)


MODEL = OutputKind("a model that Redan saved", _is_container("model"), receipt=True)
SCAN_DETECTOR = OutputKind("a scan detector that Redan saved", _is_container("scan-detector"))
EXPORT = OutputKind("a model that Redan exported", _is_export)
PREDICTIONS = OutputKind("a table of Redan's predictions", starts_with(rb"row,score,flagged\n"))
TABLE = OutputKind("a table as Redan wrote it", receipt=True)
# The history that `watch --follow` appends to holds the same lines, and must never be replaced.
ALERTS = OutputKind("the alerts of one finished `redan watch`, as it wrote them", receipt=True)


def held_out_table(model: Path) -> OutputKind:
    """The kind of `--test-out`, for the command that saves its model as `model`.

    Release 0.2.0 gave no receipts, and a copy loses them. Beside a model without one, the table may be
    what the same command wrote before.
    """

    def beside_model_without_receipt(_: Path) -> bool:
        return MODEL.recognise(model) and not Output(model, MODEL).has_receipt()

    return replace(TABLE, may_be_identical=beside_model_without_receipt)


_is_page = starts_with(rb'\s*<!doctype html>\s*<html lang="en">.*<title>Redan: ')


def _part_of_result(path: Path, record: Path, kind: str, looks_right: Callable[[Path], bool]) -> Output:
    """A file whose kind is that of the JSON `record` beside it."""
    has_kind = starts_with(rb'\{\s*"format": ?\d+,\s*"kind": ?"%s"' % re.escape(kind).encode())
    description = f"part of an earlier {kind} result"
    return Output(path, OutputKind(description, lambda file: has_kind(record) and looks_right(file)))


def result_outputs(folder: str | os.PathLike[str], kind: str) -> list[Output]:
    """report.html and result.json, for a record of this `kind`. An audit has rows.jsonl before them."""
    tests = {"report.html": _is_page, "result.json": Path.is_file}
    if kind == "audit":
        tests = {"rows.jsonl": starts_with(rb'\{"row": \d+, "status": "')} | tests
    record = Path(folder, "result.json")
    return [_part_of_result(Path(folder, name), record, kind, test) for name, test in tests.items()]


def study_outputs(folder: Path, paper: str) -> list[Output]:
    """PAPER.html, PAPER.md and PAPER.json."""
    tests = {"html": _is_page, "md": starts_with(rb"# [^\n]+\n\n\*\*"), "json": Path.is_file}
    record = folder / f"{paper}.json"
    return [
        _part_of_result(folder / f"{paper}.{suffix}", record, "reproduction", test)
        for suffix, test in tests.items()
    ]
