"""The paper's query attacks and fingerprints, and its networks with fewer features."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redan.attacks.fingerprint import fingerprint
from redan.attacks.transfer import SUBSTITUTES, substitute
from redan.core.arrays import take_columns
from redan.core.spool import join_rows
from redan.defenses.pools.cuts import flag_chance
from redan.rules.edits import apply
from redan.studies.mtd.arena import Arena, Figure, Target, detector_of, mean

LIMITS = (10, 25, 100, 500)
FEWER = 500


def query_figures(arena: Arena, name: str, target: Target) -> Iterator[Figure]:
    """A row stops at its first benign verdict, so the run with the highest limit holds those with less."""
    probes = []
    for box, rows in (("black", arena.parts.synthetic), ("gray", arena.parts.train)):
        claims = arena.attack(f"query-{box}", target, arena.grant(rows, arena.unlimited), max(LIMITS))
        count, claimed = target.X.shape[0] or np.nan, claims.proposals
        for limit in LIMITS:
            spent = claims.spent[claims.spent <= limit]
            yield f"query-{box}", name, f"limit {limit}", len(spent) / count
            yield "queries", name, f"{box}-box, {limit}", mean(spent)
        ours = mean(np.isfinite(arena.costs(target, target.X, claimed)))
        yield f"query-{box}", name, f"limit {max(LIMITS)}, ours", ours
        if len(claimed.row):
            probes.append(apply(arena.threat, target.X, claimed).X)
            chance = flag_chance(target.detector, probes[-1], target.threshold)
            yield "repeat", name, f"{box}-box query", 1 - mean(chance)

    # Rows that only just passed lie at the boundary, where a new model shows soonest.
    live = target.live(arena.seed)
    found = fingerprint(lambda X: live(X) > target.threshold, join_rows([*probes, arena.victims]))
    for nature in ("static", "hybrid", "dynamic"):
        yield "fingerprint", name, nature, float(found.nature == nature)
    yield "fingerprint", name, "probes that changed", found.changed / found.probes
    if found.nature == "hybrid":
        yield "period", name, "queries", float(found.query_budget or np.nan)


def feature_figures(arena: Arena) -> Iterator[Figure]:
    """Tables with under twice the paper's 500 features keep a quarter of theirs."""
    from sklearn.feature_selection import chi2

    rows, width = arena.parts.train, arena.X.shape[1]
    X, y = arena.X[rows], arena.y[rows] == 1
    with np.errstate(invalid="ignore"):
        order = np.argsort(-np.nan_to_num(chi2(X, y)[0]), kind="stable")
    for kept in (np.sort(order[: FEWER if width >= 2 * FEWER else max(width // 4, 1)]), np.arange(width)):
        network = substitute(take_columns(X, kept), y, *SUBSTITUTES["single-dnn"][0], arena.seed)
        detector = detector_of(replace(network.remap(kept, width), fill=None), "network")
        target = arena.target(detector, 0.5, arena.victims)
        claims = arena.attack("query-gray", target, arena.grant(rows, arena.unlimited), max(LIMITS))
        evaded = mean(np.isfinite(arena.costs(target, target.X, claims.proposals)))
        yield "features", f"{len(kept):,} features", "evaded", evaded
