"""Query attacks and fingerprints of the paper "Effectiveness of Moving Target Defenses", and a ranking."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.feature_selection import chi2
from threadpoolctl import threadpool_limits
from typing_extensions import TypedDict

from redan.attacks.catalogue import OWN_ATTACKS
from redan.attacks.fingerprint import fingerprint
from redan.attacks.transfer import SUBSTITUTES, substitute
from redan.auditor.audit import audit_table
from redan.auditor.settings import AuditSettings
from redan.core.arrays import take_columns
from redan.core.progress import no_progress
from redan.core.spool import join_rows
from redan.defenses.choice import Candidate, build, choose
from redan.defenses.methods import methods
from redan.defenses.pools.cuts import at_fpr, flag_chance
from redan.defenses.pools.members import FAMILIES
from redan.defenses.pools.recipes import RECIPES
from redan.models.detector import Detector, Options
from redan.rules.edits import apply
from redan.studies.harness import (
    Figure,
    StudyResult,
    StudySettings,
    Tables,
    add_figures,
    common_fields,
    mean,
    read_paper,
)
from redan.studies.mtd.testbed import (
    FPR,
    DefenseTarget,
    MtdSize,
    MtdTestbed,
    build_defense,
    detector_of,
    find_app_sets,
)
from redan.studies.mtd.transfer import TransferExperiments, live_metrics

PAPER = read_paper("redan.studies.mtd")
FULL = MtdSize(rows=20_000, attacked=230, audited=200, synthetic=[10, 100], training=[25, 50, 75], effort=0.3)
QUICK = MtdSize(rows=1000, attacked=30, audited=40, synthetic=[10], training=[25], effort=0.05)
# The paper's defenses, and one StratDef that moves even where its game picks a single member.
EVALUATED = (
    "deepmtd",
    "morphence",
    "mtdeep",
    "stratdef",
    "stratdef-variety-uniform",
    "majority",
    "veto",
    "nn-at",
)
# The paper's limits on the queries for a row, and the size of its reduced feature set.
_QUERY_LIMITS = (10, 25, 100, 500)
_FEWER_FEATURES = 500
# The ranking: its published defenses, the budget of its audits, and its two further rows.
RANKED = tuple(RECIPES)
BUDGET = 5.0
HARDENED = "Redan's default"
UNDEFENDED = "undefended network"
# The label-only attacks of the ranking, their queries for a row, and their budgets.
_LABEL_ATTACKS = {"Redan": OWN_ATTACKS["labels"], "gray-box": "query-gray", "black-box": "query-black"}
_LABEL_QUERIES = 25
_LABEL_BUDGETS = (5.0, 40.0)


class AppSetResult(TypedDict):
    name: str
    features: int
    rules: str
    # The number of rows in each part of the split, and of those audited.
    rows: dict[str, int]
    tables: Tables


class MtdResult(StudyResult):
    size: MtdSize
    data: list[AppSetResult]


def run(settings: StudySettings) -> MtdResult:
    """Run every experiment on each data set and seed."""
    size = QUICK if settings.quick else FULL
    seeds = settings.seeds()
    app_sets, notes = find_app_sets(settings.data_folder())
    data = []
    for apps in app_sets:
        tables: Tables = {}
        for repetition, seed in enumerate(seeds):
            settings.progress(f"Experiments on {apps.name}", repetition, len(seeds))
            testbed = MtdTestbed(apps, size, seed, settings.jobs)
            # A library's sums depend on its number of threads, and one seed must give one result.
            with threadpool_limits(1):
                add_figures(tables, _figures(testbed), repetition, len(seeds))
        counts = {part: len(rows) for part, rows in vars(testbed.split).items()}
        counts |= {"victims": testbed.victims.shape[0], "audited": min(size["audited"], counts["test"] // 2)}
        width = len(apps.table.names)
        data.append(
            AppSetResult(name=apps.name, features=width, rules=apps.threat.source, rows=counts, tables=tables)
        )
    return {**common_fields(PAPER, seeds, notes), "size": size, "data": data}


def _figures(testbed: MtdTestbed) -> Iterator[Figure]:
    transfer = TransferExperiments(testbed)
    test = testbed.split.test
    trainer = testbed.trainer(testbed.unlimited, fpr=None)
    defenses = {RECIPES[name][0]: build_defense(trainer, name) for name in EVALUATED}
    for name, detector in defenses.items():
        target = DefenseTarget(detector, testbed.victims)
        for metric, value in live_metrics(
            target, testbed.X[test], testbed.y[test] == 1, testbed.seed
        ).items():
            yield "clean", name, metric, value
        yield from transfer.figures(name, target)
        yield from _query_attacks(testbed, name, target)
    yield from _fewer_features(testbed)
    yield from _ranking(testbed)


def _query_attacks(testbed: MtdTestbed, name: str, target: DefenseTarget) -> Iterator[Figure]:
    """A row stops at its first benign verdict, so one run with the highest limit serves every limit."""
    evasions = []
    max_queries = max(_QUERY_LIMITS)
    for box, rows in (("black", testbed.split.synthetic), ("gray", testbed.split.train)):
        claims = testbed.attack(
            f"query-{box}", target, testbed.knowledge(rows, testbed.unlimited), max_queries
        )
        for limit in _QUERY_LIMITS:
            spent = claims.spent[claims.spent <= limit]
            yield f"query-{box}", name, f"limit {limit}", len(spent) / (target.X.shape[0] or np.nan)
            yield "queries", name, f"{box}-box, {limit}", mean(spent)
        confirmed = np.isfinite(testbed.costs(target, target.X, claims.proposals))
        yield f"query-{box}", name, f"limit {max_queries}, ours", mean(confirmed)
        if len(claims.proposals.row):
            evasions.append(apply(testbed.threat, target.X, claims.proposals).X)
            chance = flag_chance(target.detector, evasions[-1], target.threshold)
            yield "repeat", name, f"{box}-box query", 1 - mean(chance)

    # Rows that only just passed lie at the boundary, where a new model shows soonest.
    live = target.live(testbed.seed)
    found = fingerprint(lambda X: live(X) > target.threshold, join_rows([*evasions, testbed.victims]))
    for nature in ("static", "hybrid", "dynamic"):
        yield "fingerprint", name, nature, float(found.nature == nature)
    yield "fingerprint", name, "probes that changed", found.changed / found.probes
    if found.nature == "hybrid":
        yield "period", name, "queries", float(found.query_budget or np.nan)


def _fewer_features(testbed: MtdTestbed) -> Iterator[Figure]:
    """The gray-box query attack on a plain network with the best features by chi-squared, and with all."""
    rows = testbed.split.train
    X, y = testbed.X[rows], testbed.y[rows] == 1
    width = X.shape[1]
    with np.errstate(invalid="ignore"):
        best_first = np.argsort(-np.nan_to_num(chi2(X, y)[0]), kind="stable")
    count = _FEWER_FEATURES if width >= 2 * _FEWER_FEATURES else max(width // 4, 1)
    for kept in (np.sort(best_first[:count]), np.arange(width)):
        network = substitute(take_columns(X, kept), y, *SUBSTITUTES["single-dnn"][0], testbed.seed)
        detector = detector_of(replace(network.remap(kept, width), fill=None), "network")
        target = DefenseTarget(detector, testbed.victims)
        claims = testbed.attack(
            "query-gray", target, testbed.knowledge(rows, testbed.unlimited), max(_QUERY_LIMITS)
        )
        evaded = np.isfinite(testbed.costs(target, target.X, claims.proposals))
        yield "features", f"{len(kept):,} features", "evaded", mean(evaded)


def _ranked_defenses(testbed: MtdTestbed) -> Iterator[tuple[str, Detector]]:
    """Each is trained for the budget and the false-positive rate that it will be judged at."""
    task = testbed.task(BUDGET)
    trainer = testbed.trainer(BUDGET, FPR)
    competing = [method for method in methods().values() if task.kinds & set(method.competes)]
    chosen = choose(task, [Candidate(method, each) for method in competing for each in method.settings])[0]
    yield HARDENED, detector_of(build(task, chosen), HARDENED)
    for name in RANKED:
        yield RECIPES[name][0], build_defense(trainer, name)
    network = trainer.vanilla[FAMILIES.index("network")]
    yield UNDEFENDED, detector_of(trainer.bits.widened(network.form), UNDEFENDED)


def _ranking(testbed: MtdTestbed) -> Iterator[Figure]:
    """Not in the paper: every defense at one false-positive rate, against full access and labels only."""
    split = testbed.split
    held_out = np.concatenate([split.test, split.spare])
    benign = held_out[testbed.y[held_out] == 0]
    malicious = split.test[testbed.y[split.test] == 1][: testbed.size["audited"]]
    table = testbed.apps.table.take(np.concatenate([malicious, benign[:100]]))
    options = Options(jobs=testbed.jobs)
    for name, trained in _ranked_defenses(testbed):
        detector, threshold = at_fpr(trained, testbed.X[benign], FPR)
        settings = AuditSettings(BUDGET, threshold, effort=testbed.size["effort"], seed=testbed.seed)
        counts = audit_table(detector, table, testbed.apps.rules, settings, options, no_progress).summary
        yield "ranking", name, "false positives", mean(flag_chance(detector, testbed.X[benign], threshold))
        yield "ranking", name, "detected", counts["detected"] / len(malicious)
        yield "ranking", name, "unbroken", (counts["proven"] + counts["open"]) / len(malicious)
        yield "ranking", name, "proven", counts["proven"] / len(malicious)

        target = DefenseTarget(detector, testbed.X[malicious], threshold)
        for budget in _LABEL_BUDGETS:
            for title, attack in _LABEL_ATTACKS.items():
                claims = testbed.attack(
                    attack, target, testbed.knowledge(split.train, budget), _LABEL_QUERIES
                )
                costs = testbed.costs(target, target.X, claims.proposals)
                yield "labels", name, f"{title}, budget {budget:g}", mean(costs <= budget)
