"""The model's scores for the unedited rows, and the malicious rows cut into the chunks of an audit."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.auditor import runner
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Floats, Ints, Matrix
from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.core.spool import Spool, Values, recut
from redan.data import BaseTable, Table, families
from redan.models.inputs import AlignedModel, rows_per_call

# An attacker who is granted the data's rows gets at most this many of each class.
GRANTED_ROWS = 2_000_000
SAMPLED = f"The attack draws on a seeded sample of at most {GRANTED_ROWS:,} rows of each class."
# Fewer rows than this, all of one class, may well share a score.
ROWS_TO_DOUBT_ONE_SCORE = 100
# Where this share of the benign rows outscores the median malicious one, the classes look swapped.
BACKWARDS_SHARE = 0.75


class Chunk(NamedTuple):
    """Audited rows, with their positions in the input, their families and their scores."""

    X: Matrix
    rows: Ints
    family: NDArray[np.object_]
    scores: Floats


@dataclass(frozen=True)
class BaselineScores:
    """The audited rows in chunks, all their scores, and the scores of the benign rows."""

    chunks: Spool[Chunk]
    audited: Values
    benign: Values

    def flagged(self, threshold: float) -> Iterator[tuple[Matrix, Floats]]:
        """Each chunk's flagged rows, and their scores."""
        for chunk in self.chunks:
            flagged = np.flatnonzero(chunk.scores > threshold)
            yield chunk.X[flagged], chunk.scores[flagged]

    def digest(self) -> str:
        """The SHA-256 of the scores, which identifies a model that has no file."""
        sha = hashlib.sha256()
        for scores in chain(self.audited, self.benign):
            sha.update(scores.astype(np.float32).tobytes())
        return sha.hexdigest()


def score_baseline(aligned: AlignedModel, settings: AuditSettings, progress: Progress) -> BaselineScores:
    """Score every benign row, and the malicious ones that the settings' `limit` samples."""
    table = aligned.table
    audited, benign = Values(), Values()
    sample = _sample(table.counts[1], settings.limit, settings.seed)
    total = table.counts[0] + (table.counts[1] if sample is None else len(sample))

    def chosen_rows() -> Iterator[tuple[Matrix, object, Ints, pl.Series]]:
        for chunk, index in table.picks(None, sample):
            chunk = chunk if len(index) == len(chunk) else chunk.take(index)
            yield chunk.X, chunk.y, chunk.rows, families.family_cells(chunk)

    def scored_malicious() -> Iterator[Chunk]:
        done = 0
        size = rows_per_call(table)
        for X, y, rows, family in recut(chosen_rows(), size):
            if total > size:
                progress("Scoring", done, total)
            scores = aligned.detector.score(X)
            malicious = np.flatnonzero(y)
            audited.add(scores[malicious])
            benign.add(scores[y == 0])
            done += len(y)
            names = families.family_names(family[malicious], table.layout)
            yield Chunk(X[malicious], rows[malicious], names, scores[malicious])

    chunks = Spool(Chunk(*piece) for piece in recut(scored_malicious(), runner.CHUNK))
    baseline = BaselineScores(chunks, audited, benign)
    # Labels are all alike on malicious rows alone, and a target that is paid by the query is not probed.
    if settings.access == "full" or table.counts[0] or not audited.count:
        refuse_constant(aligned, audited, benign)
    _refuse_swapped_classes(aligned, audited, benign)
    return baseline


def _refuse_swapped_classes(aligned: AlignedModel, audited: Values, benign: Values) -> None:
    """Refuse a model that scores the classes backwards, where encoding their labels in order explains it."""
    is_named = {"0", "1"} & {*aligned.options.malicious, *aligned.options.benign}
    if is_named or aligned.detector.native or not (aligned.table.malicious_sorts_first and audited.count):
        return
    if benign.above(audited.median()) > BACKWARDS_SHARE * benign.count:
        raise InputError(
            "The model scores benign rows above malicious ones, as if a LabelEncoder had made the malicious "
            "label its class 0. Give --malicious both that label and the model's class for it, 0 or 1."
        )


def refuse_constant(aligned: AlignedModel, *scores: Values) -> None:
    """Refuse a model that gives one score to everything: it is being misread, and a proof would be empty."""
    table = aligned.table
    count = sum(part.count for part in scores)
    if not count:
        raise InputError(
            f"The model can score no row of {table.source}. Fill missing cells as you did for training."
        )
    score = min(part.low for part in scores)
    if aligned.detector.stateful or score != max(part.high for part in scores):
        return
    both_classes = all(table.counts)
    if not both_classes and count < ROWS_TO_DOUBT_ONE_SCORE:
        return
    # Random rows, from all zeros to all ones.
    rng = np.random.default_rng(0)
    densities = np.linspace(0, 1, 33)[:, None]
    probes = (rng.random((len(densities), len(table.names))) < densities).astype(np.uint8)
    if not both_classes and not table.zero_one.all():
        # Flows of one attack often share a leaf in every tree, and so do rows of zeros and ones.
        probes = probes * np.where(table.zero_one, 1, np.round(10 ** rng.uniform(0, 8, probes.shape)))
    others = aligned.detector.score(probes)
    if (others[~np.isnan(others)] == score).all():
        raise InputError(
            f"The model gives every row of {table.source} the same score, {score:.6g}. Check that it was "
            "fitted on these columns, at this scale; for XGBoost, try --zeros missing or --zeros value."
        )


def granted_rows(table: BaseTable, seed: int, side: bool = False) -> Table:
    """The table in memory, for the attacks that learn from it: a seeded sample, if it is very large.

    With `side` it keeps the columns that are no features, which a model that is yet to be opened may read.
    """
    if max(table.counts) <= GRANTED_ROWS:
        return table if isinstance(table, Table) else table.gather(side=side)
    benign, malicious = (_sample(count, GRANTED_ROWS, seed) for count in table.counts)
    sample = table.gather(benign, malicious, side)
    return replace(sample, notes=(*table.notes, SAMPLED))


def _sample(count: int, limit: int | None, seed: int) -> Ints | None:
    """`limit` sorted positions out of `count`, or None for all of them."""
    if limit is None or limit >= count:
        return None
    return np.sort(np.random.default_rng(seed).choice(count, limit, replace=False))
