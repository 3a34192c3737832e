"""How much a hidden Markov model's log-likelihood rests on each probability, whatever its storage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.faults.engines.base import Pass
from redan.faults.engines.markov import CLASSES, LANES, Markov, posterior, sweep
from redan.faults.subject import Subject

LEVELS = (0.05, 0.1, 0.2, 0.5, 0.75)
FACTORS = np.array([1 + sign * level for level in LEVELS for sign in (1, -1)])
# The entries of a matrix that count as its most sensitive, and the distinct rows of a class that are used.
TOP, ROWS = 10, 300
# Scaling so small a chance of a symbol that a row lacks moves its log-likelihood by under a millionth.
_NEGLIGIBLE = 1e-9


def log_likelihoods(subject: Subject, now: Pass) -> dict[str, float]:
    """Each model's mean log-likelihood on the rows of its own class."""
    pairs = zip(CLASSES, now.kept, (subject.malicious, subject.benign), strict=True)
    return {name: float(np.average(own, weights=counts)) for name, own, counts in pairs}


def shifts(subject: Subject, at: int, counts: Ints) -> Floats:
    """Entries of a matrix by FACTORS: the change of mean log-likelihood once that entry is scaled, and its
    row renormalised. Each row counts `counts` times."""
    assert isinstance(subject.engine, Markov)
    total = np.zeros((*subject.engine.tensors[at].values.shape, len(FACTORS)))
    _shifts(subject.engine.arrays(subject.original, at // 2), counts, at % 2 == 1, FACTORS, total)
    return total.reshape(-1, len(FACTORS)) / counts.sum()


def sensitivity(subject: Subject, flips: Sequence[dict[str, Any]], seed: int) -> list[dict[str, Any]]:
    """For each matrix, its most sensitive entries, and which of them the searched `flips` hit too."""
    found = []
    for at, tensor in enumerate(subject.engine.tensors):
        counts = (subject.malicious, subject.benign)[at // 2].copy()
        counts[np.random.default_rng(seed).permutation(np.flatnonzero(counts))[ROWS:]] = 0
        both = shifts(subject, at, counts).reshape(-1, len(LEVELS), 2)
        # Of the rise and the fall at each level, the one that matters more.
        change = np.take_along_axis(both, np.abs(both).argmax(axis=2)[..., None], 2)[..., 0]
        ranks = np.argsort(-np.abs(change), axis=0, kind="stable")[:TOP]
        hit = [flip for flip in flips if flip["tensor"] == tensor.name]
        entries = []
        for index in ranks[:, -1].tolist():
            place = subject.place(at, index)
            flipped = any(
                flip["feature"] == place["feature"] if at % 2 else flip["index"] == index for flip in hit
            )
            steady = bool((ranks == index).any(axis=0).all())
            entries.append(
                {
                    "index": index,
                    **place,
                    "change": change[index].tolist(),
                    "steady": steady,
                    "flipped": flipped,
                }
            )
        found.append(
            {"tensor": tensor.name, "rows": int(counts.sum()), "levels": list(LEVELS), "entries": entries}
        )
    return found


@jit.kernel
def _shifts(model: Any, counts: Ints, emissions: bool, factors: Floats, total: Floats) -> None:
    starts, symbols, start, ones, moves, emitted = model
    states, back = len(start), moves.T.copy()
    own, seen = np.ones((2, states + 1, LANES)), np.empty((2, len(emitted), LANES))
    for row in range(len(counts)):
        sequence = symbols[starts[row] : starts[row + 1]]
        if counts[row] == 0 or len(sequence) == 0:
            continue
        scaled = posterior(sequence, start, moves, emitted)[0]
        mirrored = scaled[::-1].copy()
        for state in range(states):
            t = 0
            for entry in range(total.shape[1]):
                chance = emitted[entry, state] if emissions else moves[state, entry]
                present = emissions and t < len(sequence) and sequence[t] == entry
                if emissions and not present and chance < _NEGLIGIBLE:
                    continue
                for lane in range(len(factors)):
                    c = 1 / (1 + (factors[lane] - 1) * chance)
                    own[0, states, lane] = own[1, states, lane] = c if emissions else 1.0
                    for j in range(states):
                        scale = 1.0 if emissions else c * (factors[lane] if j == entry else 1.0)
                        own[0, j, lane], own[1, j, lane] = moves[state, j] * scale, back[state, j]
                ratio = sweep(start, moves, scaled, state, own[0], seen[0])
                if present:
                    sweep(ones, back, mirrored, state, own[1], seen[1])
                    for lane in range(len(factors)):
                        through = seen[0, t, lane] * seen[1, len(sequence) - 1 - t, lane]
                        ratio[lane] += (factors[lane] - 1) * through * scaled[t, state] * own[0, states, lane]
                    t += 1
                for lane in range(len(factors)):
                    total[state, entry, lane] += counts[row] * np.log(ratio[lane])
