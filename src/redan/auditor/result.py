"""An audit's result, and its folder on disk."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from redan.auditor.rows import CHANCE_SCHEMA, SCHEMA
from redan.core.atomic import replacing
from redan.core.errors import InputError
from redan.core.text import printable
from redan.report.document import Document
from redan.report.shown import Shown
from redan.report.terminal import audit_lines

FORMAT = 1
FILES = ("rows.jsonl", "report.html", "result.json")


@dataclass(frozen=True, eq=False, repr=False)
class Result(Shown):
    """`record` is what result.json holds, and `rows` what rows.jsonl does."""

    record: dict[str, Any]
    rows: pl.DataFrame

    @property
    def summary(self) -> dict[str, Any]:
        return self.record["summary"]

    @property
    def curve(self) -> list[dict[str, float]]:
        return self.record["curve"]

    @property
    def threshold(self) -> float:
        return self.record["threshold"]

    @property
    def budget(self) -> float:
        return self.record["budget"]

    @property
    def passed(self) -> bool:
        """Whether the share of malicious rows proven caught meets `require`. True if none was given."""
        return self.summary["proven_share"] >= (self.record["require"] or 0)

    def __repr__(self) -> str:
        return "\n".join(map(printable, audit_lines(self.record)))

    def document(self) -> Document:
        from redan.report import audit, evasions

        evaded = (self.rows["status"] == "evaded").arg_true().gather(evasions.shown(self.record))
        return audit.document(self.record, self.rows[evaded].iter_rows(named=True))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write result.json, rows.jsonl and report.html, or leave the folder as it was."""
        from redan.report.folder import write

        with replacing(*(Path(folder, name) for name in FILES)) as (rows, report, record):
            with rows.open("w", encoding="utf-8") as file:
                for row in self.rows.iter_rows(named=True):
                    row["edits"] = {name: _short(value) for name, value in row["edits"].items()}
                    row["lower"], row["upper"] = _short(row["lower"]), _short(row["upper"])
                    file.write(json.dumps(row) + "\n")
            write(report, record, self.record, self.document())

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Result":
        """Read what `save` wrote."""
        try:
            record = json.loads(Path(folder, "result.json").read_text(encoding="utf-8"))
            if record["format"] != FORMAT:
                raise InputError(f"{folder} has format {record['format']!r}, not {FORMAT}. Upgrade Redan.")
            with Path(folder, "rows.jsonl").open(encoding="utf-8") as file:
                rows = [json.loads(line) for line in file]
            text = any(isinstance(value, str) for row in rows for value in row["edits"].values())
            schema = SCHEMA | ({"edits": pl.Object} if text else {})
            schema |= CHANCE_SCHEMA if rows and "chance" in rows[0] else {}
            columns = [
                pl.Series(name, [row[name] for row in rows], kind, strict=False)
                for name, kind in schema.items()
            ]
            if len(rows) != record["summary"]["malicious"]:
                raise ValueError("rows.jsonl does not have the rows that result.json counts")
        except InputError:
            raise
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename}: {error.strerror}. Give the --out folder of an audit."
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"The result in {folder} is damaged ({error}). Run the audit again.") from error
        return cls(record, pl.DataFrame(columns))


def _short(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
