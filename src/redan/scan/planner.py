"""The planning attacker: it rehearses on a copy of the detector, for the most ports before an alarm.

It knows the model and its limits, but neither the secret nor the ports of the targets that it is judged on.
"""

import heapq
from functools import cache

from redan.scan.detector import ScanDetector
from redan.scan.moves import KNOWING, Move, Moves
from redan.scan.network import Kind
from redan.scan.scans import Job, Scan, steady

# The second number applies where some move loses no port in the first. The quickest such move may have been
# lucky, and telling costs little: one early alarm drops a move.
REHEARSALS = (6, 80)


def plan(detector: ScanDetector, job: Job, moves: Moves = KNOWING, seed: int = 0) -> Move:
    """The move that, repeated, resolves the most ports in the rehearsals; of equals, the quickest.

    The search is best first, and exact. A move's bound is what it got in the rehearsals that it has run, plus
    all that its kind of probe could resolve in the others. The first move to lead with none left is the best.
    """

    @cache
    def start(number: int) -> Scan:
        return Scan(detector, job, [seed, 0, number])

    @cache
    def most(kind: int, number: int) -> int:
        return start(number).copy().resolvable(kind)

    @cache
    def lost(move: Move, number: int) -> int:
        # An Xmas probe leaves the record of a FIN.
        if move.kind == Kind.XMAS:
            return lost(move._replace(kind=int(Kind.FIN)), number)
        return most(move.kind, number) - start(number).copy().finish(steady(move)).resolved

    for rehearsals in REHEARSALS:
        every, harm = frozenset(range(rehearsals)), [0] * rehearsals
        whole = {kind: sum(most(kind, at) for at in every) for kind in {move.kind for move in moves}}
        queue = sorted((-whole[move.kind], move.delay, move.cover, move, every) for move in moves)
        while True:
            negated, delay, cover, move, left = queue[0]
            if not left:
                break
            # The rehearsal that cost other moves most is the likeliest to drop this one early.
            number = max(left, key=harm.__getitem__)
            harm[number] += lost(move, number)
            heapq.heapreplace(queue, (negated + lost(move, number), delay, cover, move, left - {number}))
        if -negated < rehearsals * job.ports:
            break
    return move
