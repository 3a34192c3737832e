"""Runs of flagged queries: the evidence of a walk among rows with numbers, such as network flows.

Ordinary flows lie as near to malicious ones as to each other, so nearness to some remembered row shows
nothing. A flow is suspected only if it lies near a row of the current run: the latest flagged or suspected
queries, with no passed one between them.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from redan.stateful.hamming import MAX_RADIUS, STEP_SHARE
from redan.stateful.sketch import SUSPECTED

# What a row does to a run, as bits of its record's `run_effect`. With both, it starts a new run.
ENDS_RUN = 1
JOINS_RUN = 2
# A flow's first edit changes many derived cells, so a row that the model flagged covers this share of the
# scale. A suspected row covers only the step radius of hamming.py.
LEAP_SHARE = 0.5
# This many suspected rows within CROWD_RADIUS edits are going nowhere: they are a service's ordinary flows.
CROWD = 12
CROWD_RADIUS = 4
# A repeat is no step of a walk. A suspected flow is cleared after this many.
MAX_RETRIES = 2

_RUN_LENGTH = 32
# The key of the run that all clients' queries join.
_ALL_CLIENTS = -1


class RunMatch(NamedTuple):
    """The row of a run that is nearest to a query."""

    distance: int
    same_client: bool
    # Whether it is more than a step away. That is weak evidence, so the query starts a new run.
    leap: bool
    # Whether the run has a crowd of suspected rows around the query.
    crowded: bool


class FlaggedRuns:
    """The current run of each of `shards` groups of clients, and of all clients together."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        # A row of a run is its sketch as an integer, whether it was only suspected, and its client.
        self._runs: dict[int, deque[tuple[int, bool, int]]] = defaultdict(_empty_run)

    def match(self, query: np.void, scale: float, reach: float) -> RunMatch | None:
        """The nearest row that covers `query`, from its client's run if possible. `reach` scales radii."""
        sketch = _as_integer(query)
        client = int(query["client"])
        step = max(1, reach * min(STEP_SHARE * scale, MAX_RADIUS))
        leap = max(1, reach * LEAP_SHARE * scale)
        for shard in (client % self._shards, _ALL_CLIENTS):
            covering = []
            crowd = 0
            for other, suspected, sender in self._runs[shard]:
                edits = (sketch ^ other).bit_count()
                if edits <= (step if suspected else leap):
                    covering.append((edits, sender != client))
                if suspected and edits <= CROWD_RADIUS:
                    crowd += 1
            if covering:
                edits, foreign = min(covering)
                return RunMatch(edits, same_client=not foreign, leap=edits > step, crowded=crowd >= CROWD)
        return None

    def update(self, record: np.void) -> None:
        """Apply the `run_effect` of a row that has been judged."""
        effect = int(record["run_effect"])
        client = int(record["client"])
        for shard in (client % self._shards, _ALL_CLIENTS):
            if effect & ENDS_RUN:
                self._runs[shard].clear()
            if effect & JOINS_RUN:
                self._runs[shard].append((_as_integer(record), bool(record["status"] == SUSPECTED), client))


def _empty_run() -> deque[tuple[int, bool, int]]:
    return deque(maxlen=_RUN_LENGTH)


def _as_integer(record: np.void) -> int:
    return int.from_bytes(record["sketch"].tobytes())
