"""The planning attacker: it rehearses on a copy of the detector, for the most ports before an alarm.

It knows the model and its limits, but neither the secret nor the ports of the targets that it is judged on.
"""

import heapq

import numpy as np

from redan.scan.detector import ScanDetector
from redan.scan.moves import KNOWING, Move, Moves
from redan.scan.scans import Job, Scan, run, steady

REHEARSALS = 6


def plan(
    detector: ScanDetector, job: Job, moves: Moves = KNOWING, seed: int = 0, rehearsals: int = REHEARSALS
) -> Move:
    """The move that, repeated, resolves the most ports in the rehearsals; of equals, the quickest.

    The search is best first, and exact. A move's bound is what it got in the rehearsals it has run, plus all
    that its kind of probe could resolve in the others. The first move to lead with none left is the best.
    """
    seeds = [[seed, 0, number] for number in range(rehearsals)]
    most = {
        kind: [_resolvable(detector, job, kind, own) for own in seeds]
        for kind in {move.kind for move in moves}
    }
    queue = [(-sum(most[move.kind]), move.delay, move.cover, move, 0) for move in moves]
    heapq.heapify(queue)
    while True:
        negated, delay, cover, move, done = queue[0]
        if done == rehearsals:
            return move
        lost = most[move.kind][done] - run(detector, steady(move), job, seeds[done]).resolved
        heapq.heapreplace(queue, (negated + lost, delay, cover, move, done + 1))


def _resolvable(detector: ScanDetector, job: Job, kind: int, seed: list[int]) -> int:
    return int(np.count_nonzero(Scan(detector, job, seed).send(Move(1.0, kind, 0), job.ports)[1]))
