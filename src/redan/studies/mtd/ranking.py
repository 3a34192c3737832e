"""Beyond the paper: every defense at one false-positive rate, against attackers who adapt to it."""

from collections.abc import Iterator

import numpy as np

from redan.attacks.catalogue import OWN
from redan.auditor.audit import audit_table
from redan.auditor.settings import AuditSettings
from redan.core.progress import silent
from redan.defenses.choice import Candidate, build, choose
from redan.defenses.methods import methods
from redan.defenses.pools.cuts import at_fpr, flag_chance
from redan.defenses.pools.recipes import RECIPES
from redan.defenses.pools.workshop import FAMILIES
from redan.models.detector import Detector, Options
from redan.studies.mtd.arena import Arena, Figure, built, detector_of, mean

BUDGET, FPR = 5.0, 0.01
# Queries a row, and the budgets, at which Redan's label-only attack meets the paper's.
QUERIES, BUDGETS = 25, (5.0, 40.0)
RIVALS = {"Redan": OWN["labels"], "gray-box": "query-gray", "black-box": "query-black"}
HARDENED, PLAIN = "Redan's default", "undefended network"


def contenders(arena: Arena) -> Iterator[tuple[str, Detector]]:
    """Each is trained for the budget and the false-positive rate that it will be judged at."""
    task, shop = arena.task(BUDGET, FPR), arena.workshop(BUDGET, FPR)
    competing = [method for method in methods().values() if task.kinds & set(method.competes)]
    chosen = choose(task, [Candidate(method, each) for method in competing for each in method.settings])[0]
    yield HARDENED, detector_of(build(task, chosen), HARDENED)
    for name, (title, _) in RECIPES.items():
        yield title, built(shop, name)
    yield PLAIN, detector_of(shop.bits.widened(shop.vanilla[FAMILIES.index("network")].form), PLAIN)


def ranking_figures(arena: Arena) -> Iterator[Figure]:
    parts, y = arena.parts, arena.y
    unseen = np.concatenate([parts.test, parts.spare])
    benign, malicious = unseen[y[unseen] == 0], parts.test[y[parts.test] == 1][: arena.size.audited]
    table = arena.corpus.table.take(np.concatenate([malicious, benign[:100]]))
    for name, trained in contenders(arena):
        detector, threshold = at_fpr(trained, arena.X[benign], FPR)
        settings = AuditSettings(BUDGET, threshold, effort=arena.size.effort, seed=arena.seed)
        result = audit_table(detector, table, arena.corpus.rules, settings, Options(jobs=arena.jobs), silent)
        counts = result.summary
        yield "ranking", name, "false positives", mean(flag_chance(detector, arena.X[benign], threshold))
        yield "ranking", name, "detected", counts["detected"] / len(malicious)
        yield "ranking", name, "unbroken", (counts["proven"] + counts["open"]) / len(malicious)
        yield "ranking", name, "proven", counts["proven"] / len(malicious)

        target = arena.target(detector, threshold, arena.X[malicious])
        for budget in BUDGETS:
            for rival, attack in RIVALS.items():
                claims = arena.attack(attack, target, arena.grant(parts.train, budget), QUERIES)
                costs = arena.costs(target, target.X, claims.proposals)
                yield "labels", name, f"{rival}, budget {budget:g}", mean(costs <= budget)
