"""Fingerprinting a moving-target defense: repeating a few queries shows whether it moves, and how often.

It is static if no verdict ever changes, hybrid if verdicts change together and then hold, and otherwise
dynamic. The method is from "Effectiveness of Moving Target Defenses for Adversarial Attacks in ML-based
Malware Detection"; here it runs on many rows near the boundary, where a new model shows soonest.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from redan.core.arrays import Bools, Ints, Matrix

QUERIES = 10_000
# The rows that are asked about in turn; and how many of those that changed are then watched closely.
PROBES, CLOSE_PROBES = 48, 4
# Verdicts hold, for a hybrid target, for at least this many turns of the rows.
STEADY_TURNS = 4


@dataclass(frozen=True)
class Fingerprint:
    nature: Literal["static", "dynamic", "hybrid"]
    queries: int
    probes: int
    # The probes whose verdict changed at least once.
    changed: int
    # For a hybrid target, the queries between its moves, and the least and most that fit the answers.
    # None where it moved only once, or at no fixed count.
    query_budget: int | None = None
    query_budget_range: tuple[int, int] | None = None


def fingerprint(flagged: Callable[[Matrix], Bools], probes: Matrix, queries: int = QUERIES) -> Fingerprint:
    """`flagged` gives one live instance's verdicts, in order. The first PROBES rows of `probes` are used."""
    every = np.arange(min(probes.shape[0], PROBES))
    # Six tenths of the queries go on all the probes, and the rest on those that changed most.
    turns = max(2, 6 * queries // 10 // len(every))
    wide, changes = _watch(flagged, probes, every, turns, 0)
    spent = turns * len(every)
    changed = int(np.count_nonzero(changes))
    close = np.argsort(-changes, kind="stable")[: min(CLOSE_PROBES, changed)] if changed else every
    turns = max(0, queries - spent) // len(close)
    narrow, later = _watch(flagged, probes, close, turns, spent)
    spent += turns * len(close)
    found = Fingerprint("hybrid", spent, len(every), changed or int(np.count_nonzero(later)))
    if not found.changed:
        return replace(found, nature="static")
    # A target that moves faster than all the rows are asked looks dynamic, until only a few are watched.
    for windows, cycle in ((np.vstack([wide, narrow]), len(every)), (narrow, len(close))):
        moves = _moves(windows)
        # A few rows of a dynamic target can hold by chance, so they must show several moves.
        min_moves = 1 if cycle > len(close) or not changed else 3
        if len(moves) >= min_moves and (np.diff(moves[:, 1]) >= STEADY_TURNS * cycle).all():
            periods = _periods(moves, STEADY_TURNS * cycle)
            if not len(periods):
                return found
            central = periods[np.abs(periods - np.median(periods)) <= 1 + 0.01 * periods]
            roundest = max(central.tolist(), key=lambda count: len(str(count)) - len(str(count).rstrip("0")))
            return replace(
                found, query_budget=roundest, query_budget_range=(int(periods[0]), int(periods[-1]))
            )
    return replace(found, nature="dynamic")


def _watch(
    flagged: Callable[[Matrix], Bools], probes: Matrix, rows: Ints, turns: int, clock: int
) -> tuple[Ints, Ints]:
    """For each change of verdict, the first and last query at which the target may have moved; and each
    row's count of changes."""
    verdicts = np.zeros((turns, len(rows)), bool)
    # One turn a call, since a target may draw once for a whole batch.
    for turn in range(turns):
        verdicts[turn] = flagged(probes[rows])
    differs = verdicts[1:] != verdicts[:-1]
    last = clock + len(rows) + np.flatnonzero(differs)
    return np.column_stack([last - len(rows) + 1, last]), differs.sum(axis=0)


def _moves(windows: Ints) -> Ints:
    """The fewest moves that explain the changes, each as the window that its changes share."""
    moves: list[list[int]] = []
    for first, last in windows.tolist():
        if moves and first <= moves[-1][1]:
            moves[-1][0] = max(moves[-1][0], first)
        else:
            moves.append([first, last])
    return np.array(moves, np.int64).reshape(-1, 2)


def _periods(moves: Ints, least: int) -> Ints:
    """The longest run of query budgets that put a move in every window. Not every move need show."""
    if len(moves) < 2:
        return np.empty(0, np.int64)
    first, last = moves.T
    starts = np.arange(first[0], last[0] + 1)[:, None]
    fitting = []
    for period in range(int((last[1:] - first[:-1]).min()), least - 1, -1):
        if ((starts - first) % period <= last - first).all(axis=1).any():
            fitting.append(period)
        elif fitting:
            break
    return np.array(fitting[::-1], np.int64)
