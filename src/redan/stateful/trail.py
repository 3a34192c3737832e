"""The evidence of a walk among flows: an unbroken run of flagged queries.

Ordinary flows lie as near to malicious ones as to each other, so nearness to some remembered row shows
nothing. A flow is suspected only if it follows on from a run, which the first ordinary flow ends.
"""

from collections import defaultdict, deque
from typing import Any, NamedTuple

from redan.stateful.nearness import FARTHEST, STEP, SUSPECTED

# What a row does to a run, as bits of its record's `move`.
ENDS, JOINS = 1, 2
# A flow's first edit changes many derived cells, so a row that the model flagged reaches this share of the
# scale. Beyond STEP that is weak evidence, so the run starts afresh and only steps can follow.
LEAP = 0.5
# This many suspected rows within STILL edits go nowhere: they are a service's ordinary flows.
CROWD, STILL = 12, 4
# A repeat is no step. A suspected flow stays so for this many, while it is in the run.
RETRIES = 2
_LENGTH, _EVERYONE = 32, -1


class Lead(NamedTuple):
    distance: int
    same_client: bool
    weak: bool
    crowded: bool


class Trails:
    """The latest run of each of `lots` groups of clients, and of all clients together."""

    def __init__(self, lots: int) -> None:
        self._lots = lots
        self._runs: dict[int, deque[tuple[int, bool, int]]] = defaultdict(_run)

    def lead(self, record: Any, scale: float, reach: float) -> Lead | None:
        """The nearest row of a run that reaches this one: the client's own, if one does."""
        code, owner = _code(record), int(record["owner"])
        step = max(1, reach * min(STEP * scale, FARTHEST))
        leap = max(1, reach * LEAP * scale)
        for lot in (owner % self._lots, _EVERYONE):
            rows = [((code ^ other).bit_count(), suspected, who) for other, suspected, who in self._runs[lot]]
            near = [
                (edits, who != owner) for edits, suspected, who in rows if edits <= (leap, step)[suspected]
            ]
            if near:
                edits, stranger = min(near)
                crowd = sum(suspected and edits <= STILL for edits, suspected, _ in rows)
                return Lead(edits, not stranger, edits > step, crowd >= CROWD)
        return None

    def follow(self, record: Any) -> None:
        move, owner = int(record["move"]), int(record["owner"])
        for lot in (owner % self._lots, _EVERYONE):
            if move & ENDS:
                self._runs[lot].clear()
            if move & JOINS:
                self._runs[lot].append((_code(record), bool(record["kind"] == SUSPECTED), owner))


def _run() -> deque[tuple[int, bool, int]]:
    return deque(maxlen=_LENGTH)


def _code(record: Any) -> int:
    return int.from_bytes(record["code"].tobytes())
