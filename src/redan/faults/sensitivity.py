"""Sensitivity analysis of an HMM: how its log-likelihood changes as each probability is scaled."""

from collections.abc import Sequence

import numpy as np

from redan.core import jit
from redan.core.arrays import Floats, Ints
from redan.faults.engines.base import ForwardPass
from redan.faults.engines.hmm import CLASSES, LANES, HmmEngine, PackedHmm, forward_backward, forward_lanes
from redan.faults.record import FlipRecord, LogLikelihoods, MatrixSensitivity, SensitiveEntry
from redan.faults.target import FaultTarget

# Each probability is scaled up and down by these shares.
LEVELS = (0.05, 0.1, 0.2, 0.5, 0.75)
FACTORS = np.array([1 + sign * level for level in LEVELS for sign in (1, -1)])
# The entries of a matrix that count as its most sensitive, and the distinct rows of a class that are used.
TOP_ENTRIES = 10
MAX_ROWS = 300
# Scaling so small a chance of a symbol that a row lacks moves its log-likelihood by under a millionth.
_NEGLIGIBLE = 1e-9


def log_likelihoods(target: FaultTarget, forward: ForwardPass) -> LogLikelihoods:
    if not isinstance(target.engine, HmmEngine):
        return {}
    classes = zip(CLASSES, forward.cache, (target.malicious, target.benign), strict=True)
    return {"log_likelihood": {name: float(np.average(rows, weights=n)) for name, rows, n in classes}}


def shifts(target: FaultTarget, tensor_id: int, counts: Ints) -> Floats:
    """Entries of a matrix by FACTORS: the change of mean log-likelihood once that entry is scaled, and its
    row renormalised. Each row counts `counts` times."""
    assert isinstance(target.engine, HmmEngine)
    total = np.zeros((*target.engine.tensors[tensor_id].values.shape, len(FACTORS)))
    _shifts(target.engine.packed(target.original, tensor_id // 2), counts, tensor_id % 2 == 1, FACTORS, total)
    return total.reshape(-1, len(FACTORS)) / counts.sum()


def sensitivity(target: FaultTarget, flips: Sequence[FlipRecord], seed: int) -> list[MatrixSensitivity]:
    """For each matrix, its most sensitive entries, and which of them the searched `flips` hit too."""
    found = []
    for tensor_id, tensor in enumerate(target.engine.tensors):
        counts = (target.malicious, target.benign)[tensor_id // 2].copy()
        counts[np.random.default_rng(seed).permutation(np.flatnonzero(counts))[MAX_ROWS:]] = 0
        both = shifts(target, tensor_id, counts).reshape(-1, len(LEVELS), 2)
        # Of the rise and the fall at each level, the one that matters more.
        change = np.take_along_axis(both, np.abs(both).argmax(axis=2)[..., None], 2)[..., 0]
        ranks = np.argsort(-np.abs(change), axis=0, kind="stable")[:TOP_ENTRIES]
        hit = [flip for flip in flips if flip["tensor"] == tensor.name]
        entries: list[SensitiveEntry] = []
        for index in ranks[:, -1].tolist():
            place = target.place(tensor_id, index)
            if tensor.role == "emissions":
                flipped = any(flip["feature"] == place["feature"] for flip in hit)
            else:
                flipped = any(flip["index"] == index for flip in hit)
            steady = bool((ranks == index).any(axis=0).all())
            changes = change[index].tolist()
            entries.append({"index": index, **place, "change": changes, "steady": steady, "flipped": flipped})
        rows = int(counts.sum())
        found.append(MatrixSensitivity(tensor=tensor.name, rows=rows, levels=list(LEVELS), entries=entries))
    return found


@jit.kernel
def _shifts(model: PackedHmm, counts: Ints, is_emission: bool, factors: Floats, total: Floats) -> None:
    """A lane for each factor. The method is that of `redan.faults.engines.hmm`, with no bounds."""
    starts, symbols, start, ones, transitions, emissions = model
    states = len(start)
    reverse = transitions.T.copy()
    lanes, arrivals = np.ones((2, states + 1, LANES)), np.empty((2, len(emissions), LANES))
    for row in range(len(counts)):
        sequence = symbols[starts[row] : starts[row + 1]]
        if counts[row] == 0 or len(sequence) == 0:
            continue
        scaled = forward_backward(sequence, start, transitions, emissions)[0]
        backwards = scaled[::-1].copy()
        for state in range(states):
            t = 0
            for entry in range(total.shape[1]):
                chance = emissions[entry, state] if is_emission else transitions[state, entry]
                present = is_emission and t < len(sequence) and sequence[t] == entry
                if is_emission and not present and chance < _NEGLIGIBLE:
                    continue
                for lane in range(len(factors)):
                    c = 1 / (1 + (factors[lane] - 1) * chance)
                    lanes[0, states, lane] = lanes[1, states, lane] = c if is_emission else 1.0
                    for j in range(states):
                        scale = 1.0 if is_emission else c * (factors[lane] if j == entry else 1.0)
                        lanes[0, j, lane] = transitions[state, j] * scale
                        lanes[1, j, lane] = reverse[state, j]
                ratio = forward_lanes(start, transitions, scaled, state, lanes[0], arrivals[0])
                if present:
                    forward_lanes(ones, reverse, backwards, state, lanes[1], arrivals[1])
                    for lane in range(len(factors)):
                        through = arrivals[0, t, lane] * arrivals[1, len(sequence) - 1 - t, lane]
                        growth = factors[lane] - 1
                        ratio[lane] += growth * through * scaled[t, state] * lanes[0, states, lane]
                    t += 1
                for lane in range(len(factors)):
                    total[state, entry, lane] += counts[row] * np.log(ratio[lane])
