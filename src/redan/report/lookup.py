"""An audit's rows.jsonl, compressed into its page, where page.js finds a row by its number."""

import base64
import json
import zlib
from collections.abc import Iterable

from redan.report.records import AuditRecord
from redan.report.rules import cost_text, phrases_by_column
from redan.report.terminal import is_service, threshold_text

# The first keeps a page under 10 MB. The second bounds the time to write it, and a browser's memory.
MOST_PACKED_BYTES = 4_000_000
MOST_BYTES = 100_000_000
# zlib's last level that does not search lazily, which would take three times as long.
_LEVEL = 3


def pack(record: AuditRecord, lines: Iterable[bytes]) -> str:
    """A line of wording, as many of `lines` as fit, and the line "cut" if some do not. Deflate, in Base64."""
    compressor = zlib.compressobj(_LEVEL)
    packed = bytearray(compressor.compress(json.dumps(_wording(record)).encode() + b"\n"))
    size = 0
    for line in lines:
        size += len(line)
        if size > MOST_BYTES or len(packed) + len(line) > MOST_PACKED_BYTES:
            packed += compressor.compress(b"cut\n")
            break
        packed += compressor.compress(line)
    return base64.b64encode(packed + compressor.flush()).decode()


def _wording(record: AuditRecord) -> dict[str, object]:
    """What follows "Row 17", by status. The page puts a row's own figures in place of {upper} and {lower}."""
    budget = cost_text(record["budget"])
    by_score = not is_service(record) and "mean_chances" not in record["summary"]
    why = f" The model flags only scores above {threshold_text(record)}." if by_score else ""
    return {
        "missed": f"is missed: it gets through unedited, so the attacker has nothing to change.{why}",
        "evaded": "is caught unedited, but gets through with these edits, which cost {upper}:",
        "proven": f"is proven to stay caught: no edits within the budget ({budget}) get it through.",
        "open": f"is undecided, which is not safe. No evasion was found within the budget ({budget}), and "
        "none is ruled out that costs {lower} or more.",
        "dearer": "Beyond the budget, these edits get it through at a cost of {upper}:",
        "absent": "was not audited: it is benign, left out, outside the sample or past the end of the data.",
        "cut": "is not among the rows that this page has room for. Choose the rows.jsonl beside it.",
        "says": phrases_by_column(record["rules"]),
    }
