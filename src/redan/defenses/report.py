"""The evidence that comes with a hardened model."""

import os
from dataclasses import dataclass, field
from typing import Any

from redan.core.text import printable
from redan.defenses.terminal import hardening_lines
from redan.defenses.view import document
from redan.report import folder
from redan.report.displayable import Displayable
from redan.report.document import Document


@dataclass(frozen=True, repr=False)
class Report(Displayable):
    """`record` is JSON. Every rate in it is a pair: hits, and rows in all."""

    record: dict[str, Any]
    # The rules and the files' names, which a saved model does not carry.
    setting: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.lines()))

    @property
    def result(self) -> dict[str, Any]:
        """What result.json holds."""
        return {"format": folder.FORMAT, "kind": "hardening", **self.record, **self.setting}

    def document(self) -> Document:
        return document(self.result)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write result.json and report.html."""
        folder.save(out, self.result, self.document())

    def lines(self) -> list[str]:
        return hardening_lines(self.record)
