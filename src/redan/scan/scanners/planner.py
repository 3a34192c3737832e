"""The planning scanner: a best-first search for the move that resolves the most ports before an alarm.

It rehearses on a copy of the detector. It knows the model and its limits, but neither the secret nor the
ports of the targets that it is judged on.
"""

import heapq
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from redan.scan.detector import ScanDetector
from redan.scan.moves import KNOWING_MOVES, Move, MoveSet
from redan.scan.network import SendKind
from redan.scan.scans import REHEARSAL_SEEDS, Job, Scan, steady_scanner

# The second number applies where some move loses no port in the first. The quickest such move may have been
# lucky, and telling costs little: one early alarm drops a move.
REHEARSALS = (6, 80)


class _Candidate(NamedTuple):
    """A move in the search's heap, which puts the highest bound first, and of equals the quickest."""

    negated_bound: int
    delay: float
    cover: int
    move: Move
    unplayed: frozenset[int]


def plan(
    detector: ScanDetector,
    job: Job,
    moves: MoveSet = KNOWING_MOVES,
    seed: int = 0,
    rehearsal_counts: Sequence[int] = REHEARSALS,
) -> Move:
    """The move that, repeated, resolves the most ports in the rehearsals; of equals, the quickest.

    The search is exact. A move's bound is what it got in the rehearsals that it has played, plus all that its
    kind of probe could resolve in the others. The first move to lead with none left to play is the best.
    """

    @cache
    def fresh_scan(rehearsal: int) -> Scan:
        return Scan(detector, job, [seed, REHEARSAL_SEEDS, rehearsal])

    @cache
    def resolvable(kind: int, rehearsal: int) -> int:
        return fresh_scan(rehearsal).copy().resolvable(kind)

    @cache
    def ports_lost(move: Move, rehearsal: int) -> int:
        # An Xmas probe leaves the record of a FIN.
        if move.kind == SendKind.XMAS:
            return ports_lost(move._replace(kind=int(SendKind.FIN)), rehearsal)
        scan = fresh_scan(rehearsal).copy().finish(steady_scanner(move))
        return resolvable(move.kind, rehearsal) - scan.resolved

    kinds = {move.kind for move in moves}
    for count in rehearsal_counts:
        rehearsals = frozenset(range(count))
        bounds = {kind: sum(resolvable(kind, rehearsal) for rehearsal in rehearsals) for kind in kinds}
        heap = sorted(
            _Candidate(-bounds[move.kind], move.delay, move.cover, move, rehearsals) for move in moves
        )
        lost_in = [0] * count
        while (best := heap[0]).unplayed:
            # The rehearsal that cost other moves most is the likeliest to drop this one early.
            rehearsal = max(best.unplayed, key=lost_in.__getitem__)
            lost = ports_lost(best.move, rehearsal)
            lost_in[rehearsal] += lost
            played = best._replace(
                negated_bound=best.negated_bound + lost, unplayed=best.unplayed - {rehearsal}
            )
            heapq.heapreplace(heap, played)
        if -best.negated_bound < count * job.ports:
            break
    return best.move
