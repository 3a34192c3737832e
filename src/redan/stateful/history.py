"""The history of queries, and the rules by which it makes a new query suspect.

A query that the model passes is suspected if it lies within the radius of a flagged or known-bad row (see
hamming.py), or continues a run of flagged flows (see runs.py). Two things clear it: a passed row that is as
near, and a crowd of suspected rows with numbers. A row that is sent again keeps its status.
"""

from typing import NamedTuple

import numpy as np

from redan.stateful.hamming import scale_of
from redan.stateful.runs import CROWD, ENDS_RUN, JOINS_RUN, MAX_RETRIES, FlaggedRuns
from redan.stateful.scorer import MemberVerdicts
from redan.stateful.settings import GuardSettings
from redan.stateful.sketch import BINARY, CLEARED, FLAGGED, FLOW, KNOWN, PASSED, SUSPECTED, Records
from redan.stateful.store import SketchCache

# Within this multiple of a flagged row's radius, any member of a pool can make a query suspect.
VETO_RADII = 2.0
# The next version of a passed row differs from it by at most this share of its scale, or by two edits.
VERSION_SHARE = 0.2


class Evidence(NamedTuple):
    """Why a row is suspected. `Alert` explains the fields."""

    reason: str
    distance: int
    same_client: bool


class Judgement(NamedTuple):
    """What the history makes of one query."""

    # One of the statuses of sketch.py.
    status: int
    evidence: Evidence | None
    seen_before: bool
    # Whether the history changed in a way that other workers must learn.
    is_news: bool


class QueryBatch:
    """One client's rows as `records`, with the `model`'s verdicts on them.

    The fields that are used row by row are taken out once, since indexing a record array is slow.
    """

    def __init__(self, records: Records, client: int, keys: list[int], model: MemberVerdicts) -> None:
        self.records = records
        self.client = client
        self.keys = keys
        self.model = model
        self.has_numbers: list[bool] = [row_type != BINARY for row_type in records["row_type"].tolist()]
        # Views, through which the history fills in the records.
        self.statuses = records["status"]
        self.run_effects = records["run_effect"]


class QueryHistory:
    """The queries of one client or of many, which `shards` keeps from evicting each other's passed rows.

    `known` holds the known-bad rows. `pooled` says whether the model is a moving-target pool.
    """

    def __init__(self, settings: GuardSettings, known: SketchCache, shards: int, pooled: bool) -> None:
        self.passed = SketchCache(settings.memory, shards)
        # Flagged rows share one shard, or a client could make its own probes the first to be evicted.
        self.flagged = SketchCache(settings.memory)
        self.runs = FlaggedRuns(shards)
        self._known = known
        self._reach = settings.reach
        self._pooled = pooled

    def cache_for(self, status: int) -> SketchCache:
        """The cache that holds rows of this status."""
        return self.passed if status < FLAGGED else self.flagged

    def observe(self, batch: QueryBatch, row: int) -> Judgement:
        """Judge and remember one `row` of `batch`, and fill in its record."""
        model = batch.model
        has_numbers = batch.has_numbers[row]
        earlier = self._lookup(batch.keys[row])
        is_new = earlier is None
        if earlier is None:
            status, evidence = self._judge(batch, row, repeats=0)
        elif has_numbers and earlier["status"] == SUSPECTED and not model.any_member[row] and _retry(earlier):
            # A suspicion of numbers can lapse, or one false positive could block a service for good.
            status, evidence = self._judge(batch, row, repeats=int(earlier["repeats"]))
            is_new = status < FLAGGED
        else:
            status = int(earlier["status"])
            evidence = None
            if status > FLAGGED and not model.all_members[row]:
                reason = "known-bad" if status == KNOWN else "repeat"
                evidence = Evidence(reason, distance=0, same_client=bool(earlier["client"] == batch.client))
        # Only the operator makes a row KNOWN, so the record that goes to other workers never says so.
        batch.statuses[row] = min(status, SUSPECTED)
        if is_new:
            self.cache_for(status).add(batch.records, row, batch.keys[row], batch.client)
        if has_numbers:
            batch.run_effects[row] |= ENDS_RUN if status < FLAGGED else JOINS_RUN
            self.runs.update(batch.records[row])
        return Judgement(status, evidence, earlier is not None, is_new or has_numbers)

    def _lookup(self, key: int) -> np.void | None:
        # A row that is in both caches passed in the end, so the order matters.
        for cache in (self._known, self.passed, self.flagged):
            if key in cache.slots:
                return cache.get(key)
        return None

    def _judge(self, batch: QueryBatch, row: int, repeats: int) -> tuple[int, Evidence | None]:
        """A row's status. All searches come first, so that their time does not tell the model's verdict."""
        passed, flagged = self.passed, self.flagged
        queries, model = batch.records, batch.model
        has_numbers = batch.has_numbers[row]
        scale = scale_of(queries, row, passed.records, len(passed.slots), flagged.records, len(flagged.slots))
        near = self._nearest(queries, row, scale, self._reach)
        in_veto_range = near
        if near is None and self._pooled:
            in_veto_range = self._nearest(queries, row, scale, VETO_RADII * self._reach)

        is_version = crowded = False
        if in_veto_range:
            version_radius = max(2, int(VERSION_SHARE * scale))
            radius = min(version_radius, in_veto_range.distance)
            # A client that walks from its own flagged row gets no cover from other clients' traffic.
            is_version = passed.has_neighbours(
                queries, row, PASSED, radius, same_client=in_veto_range.same_client
            )
            if has_numbers and not is_version:
                crowded = repeats >= CROWD or flagged.has_neighbours(
                    queries, row, SUSPECTED, version_radius, needed=CROWD
                )
        run = self.runs.match(queries[row], scale, self._reach) if has_numbers else None
        run_cleared = run is not None and passed.has_neighbours(
            queries, row, PASSED, run.distance, same_client=run.same_client
        )

        if model.drawn[row]:
            return FLAGGED, None
        if near and not (is_version or crowded):
            return SUSPECTED, near
        if run and not (run_cleared or run.crowded):
            # A repeat stays suspected only while the row itself is in the run.
            retries_allowed = MAX_RETRIES if run.distance == 0 else 0
            if repeats <= retries_allowed:
                batch.run_effects[row] = ENDS_RUN if run.leap else 0
                return SUSPECTED, Evidence("repeat" if repeats else "walk", run.distance, run.same_client)
        if in_veto_range and not is_version and model.any_member[row]:
            return SUSPECTED, in_veto_range._replace(reason="veto")
        if (near and is_version) or run_cleared or model.any_member[row]:
            return CLEARED, None
        return PASSED, None

    def _nearest(self, queries: Records, row: int, scale: float, reach: float) -> Evidence | None:
        """The nearest flagged or known-bad row whose radius covers the query. A tie goes to the known one."""
        edits, slot = self.flagged.nearest(queries, row, scale, reach)
        known_edits, known_slot = self._known.nearest(queries, row, scale, reach)
        if known_slot >= 0 and (slot < 0 or known_edits <= edits):
            return Evidence("known-bad", known_edits, same_client=False)
        if slot < 0:
            return None
        return Evidence("walk", edits, bool(self.flagged.records["client"][slot] == queries["client"][row]))


def _retry(record: np.void) -> bool:
    """Count a repeat of a suspected row, and say whether to judge it again. A flow is, every time."""
    record["repeats"] = min(record["repeats"] + 1, CROWD)
    return bool(record["row_type"] == FLOW or record["repeats"] == CROWD)
