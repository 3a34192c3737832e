"""The model's scores for the unedited rows, and the malicious rows cut into the chunks of an audit."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redan.auditor import runner
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Floats, Ints, Matrix, stored
from redan.core.progress import Progress
from redan.core.spool import Spool, Values, recut
from redan.data import Table, families
from redan.models.inputs import AlignedModel

# Rows a call of the model. A library may round a row differently in another batch, so the calls are cut by
# the table's shape alone, never by how it was read.
SCORED_ROWS, SCORED_CELLS = 2**17, 2**25
# An attacker who is granted the data's rows gets at most this many of each class.
GRANTED_ROWS = 2_000_000
SAMPLED = f"The attack draws on a seeded sample of at most {GRANTED_ROWS:,} rows of each class."


class Chunk(NamedTuple):
    """Audited rows, with their positions in the input."""

    X: Matrix
    rows: Ints
    family: NDArray[np.object_]
    scores: Floats


@dataclass(frozen=True)
class BaselineScores:
    chunks: Spool[Chunk]
    # The scores of the audited rows, and of the benign ones.
    audited: Values
    benign: Values

    def flagged(self, threshold: float) -> Iterator[tuple[Matrix, Floats]]:
        """Each chunk's flagged rows, and their scores."""
        for chunk in self.chunks:
            flagged = np.flatnonzero(chunk.scores > threshold)
            yield chunk.X[flagged], chunk.scores[flagged]

    def behaviour(self) -> str:
        """A model with no file is known by its scores on the data."""
        sha = hashlib.sha256()
        for scores in chain(self.audited, self.benign):
            sha.update(scores.astype(np.float32).tobytes())
        return sha.hexdigest()


def take_census(bound: AlignedModel, settings: AuditSettings, progress: Progress) -> BaselineScores:
    """Score every benign row, and the malicious ones that `--limit` samples."""
    table, audited, benign = bound.table, Values(), Values()
    places = _sample(table.counts[1], settings.limit, settings.seed)
    total = table.counts[0] + (table.counts[1] if places is None else len(places))

    def pieces() -> Iterator[tuple[Any, ...]]:
        for chunk, index in table.picks(None, places):
            chunk = chunk if len(index) == len(chunk) else chunk.take(index)
            yield chunk.X, chunk.y, chunk.rows, families.written(chunk)

    def scored() -> Iterator[tuple[Any, ...]]:
        done, size = 0, scored_rows(table)
        for X, y, rows, family in recut(pieces(), size):
            if total > size:
                progress("Scoring", done, total)
            scores, own = bound.detector.score(X), np.flatnonzero(y)
            audited.add(scores[own])
            benign.add(scores[y == 0])
            done += len(y)
            yield X[own], rows[own], families.named(family[own], table.layout), scores[own]

    return BaselineScores(Spool(Chunk(*piece) for piece in recut(scored(), runner.CHUNK)), audited, benign)


def scored_rows(table: Table) -> int:
    """How many rows to hand the model at once."""
    dense = stored(table.X) is table.X
    return min(SCORED_ROWS, max(1024, SCORED_CELLS // len(table.names)) if dense else SCORED_ROWS // 4)


def granted(table: Table, seed: int, side: bool = False) -> Table:
    """The table in memory, for the attacks that learn from it: a seeded sample, if it is very large.

    One that is yet to be bound to a model needs its `side`, since the model may read a column of it.
    """
    if max(table.counts) <= GRANTED_ROWS:
        return table if table.whole is None else table.gather(side=side)
    benign, malicious = (_sample(count, GRANTED_ROWS, seed) for count in table.counts)
    sample = table.gather(benign, malicious, side)
    return replace(sample, notes=(*table.notes, SAMPLED))


def _sample(count: int, limit: int | None, seed: int) -> Ints | None:
    if limit is None or limit >= count:
        return None
    return np.sort(np.random.default_rng(seed).choice(count, limit, replace=False))
