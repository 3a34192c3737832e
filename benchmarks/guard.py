"""The guard and the adaptive moving target, against MalProtect and the published moving-target defenses.

python benchmarks/guard.py [--seeds SEED ...] [--only DATA ...] [--reach FACTOR]

Distinct rows are split 70/30. Models are fitted on the first part and cut at 1% false positives. Of the
second, 200 malicious rows are kept for the attacker, and the rest, with all their repeats, are the stream
that one client sends before each attack. A row evades when any valid query for it is answered "benign".
The exit status is 1 if a target is missed.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1")

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from common import TABLES, data_folder, print_row
from guard_attacks import APPS, FLOW, PAPER, Attack, Fresh, Live, World, jumps, leanings
from xgboost import XGBClassifier

from redan.attacks.meter import Grant
from redan.core.arrays import to_dense
from redan.data import Labels, read_table
from redan.defenses.choice import Candidate, build, lasting_threshold, reserve
from redan.defenses.methods import method_named
from redan.defenses.pools.cuts import recut
from redan.defenses.pools.recipes import RECIPES
from redan.defenses.pools.workshop import Workshop
from redan.defenses.task import Task
from redan.models.detector import Detector
from redan.models.forms import Lowered, Pool
from redan.models.load import as_detector
from redan.models.saved import Model
from redan.rules.choose import choose
from redan.rules.resolve import resolve
from redan.stateful import Guard, GuardSettings
from redan.stateful.malprotect import MalProtect
from redan.studies.mtd.arena import EVALUATED
from redan.training.splits import row_groups

FPR, VICTIMS, FLOWS = 0.01, 200, 60_000
CTU = "ctu13/capture20110816.binetflow.gz"
FALSE, ADDED = "false positives", "points of false positives that the guard adds"
CAPTURES = {
    "ctu13": CTU,
    "iot23": "iot23/34-1.conn.log.labeled.gz",
    "cicids": "cicids2017/cicids2017_sample.first2800.csv.gz",
    "cicids-improved": "cicids2017-improved/*.csv.gz",
}


def load(name: str) -> tuple[Any, Any]:
    if name in CAPTURES:
        table = read_table(sorted(data_folder().glob(CAPTURES[name])))
        table = replace(table, X=np.where(np.isinf(table.X), np.nan, table.X))
    elif name == "ctu13-background":
        table = read_table(
            data_folder() / CTU,
            Labels(None, ("Botnet",), ("Normal", "Background")),
        )
        table = table.take(
            np.flatnonzero((table.y == 1) | (np.arange(len(table)) % (len(table) // FLOWS) == 0))
        )
    else:
        table = read_table(sorted(data_folder().glob(TABLES[name])))
        table = replace(table, X=np.nan_to_num(to_dense(table.X, np.float32)).astype(np.uint8))
    rules, source = choose(
        {"drebin215": data_folder() / "drebin215/rules.toml", "defensedroid": "drebin"}.get(name), table
    )
    return replace(table, side=None, label=None), resolve(rules, table, source)


def world_of(table: Any, threat: Any, seed: int, settings: GuardSettings) -> World:
    rng, X, y = np.random.default_rng(seed), table.X, table.y
    first, group = np.unique(row_groups(X), return_index=True, return_inverse=True)[1:]
    fitted = rng.random(len(first)) < 0.7
    kept = rng.permutation(np.flatnonzero(~fitted & (y[first] == 1)))[:VICTIMS]
    stream = np.flatnonzero(~fitted[group] & ~np.isin(group, kept))
    # Flows keep their order in time. The tables of apps are sorted by class, which no traffic is.
    stream = rng.permutation(stream) if table.zero_one.all() else stream
    train, budget = table.take(np.sort(first[fitted])), threat.budget_for(None)
    task = Task(train, threat, budget, FPR, np.arange(X.shape[1]), seed)
    grant = Grant(threat, budget, train.X[train.y == 0], None, seed)
    traffic = X[rng.permutation(np.flatnonzero(fitted[group]))]
    return World(task, grant, traffic, X[stream], y[stream], X[first[kept]], settings)


def plain(world: World) -> Detector:
    (rest, reserved), table = reserve(world.task), world.task.table
    detector = as_detector(XGBClassifier(n_jobs=1).fit(table.X[rest], table.y[rest]))
    return replace(detector, threshold=lasting_threshold(detector.score(table.X[reserved]), FPR))


def published(world: World) -> Iterator[tuple[str, Detector]]:
    rest, reserved = reserve(world.task)
    shop = Workshop(replace(world.task, table=world.task.table.take(rest)), FPR)
    for name in EVALUATED:
        lowered = shop.bits.widened(RECIPES[name][1](shop))
        if not isinstance(lowered.form, Pool):
            lowered = replace(lowered, form=Pool((lowered.form,), np.zeros(1), np.ones(1, np.int64), "vote"))
        yield RECIPES[name][0], detector_of(recut(lowered, world.task.table.X[reserved], FPR))


def detector_of(lowered: Lowered) -> Detector:
    return Model(lowered, None, 0.5, "pool").detector()


def bare(detector: Detector, world: World) -> tuple[Fresh, Any]:
    """The target, and its verdicts on the stream."""

    def fresh() -> Live:
        score = detector.session(world.task.seed) if detector.session else detector.score
        return lambda X, client: score(X) > detector.threshold

    return fresh, fresh()(world.stream, "")


def guard_of(detector: Detector, world: World) -> Guard:
    return Guard(detector, settings=world.settings, secret=bytes([world.task.seed]), clock=float)


def guarded(detector: Detector, world: World) -> tuple[Fresh, Any]:
    guard = guard_of(detector, world)
    flags = guard.answer(world.stream, "gateway").flagged
    return lambda: partial(lambda own, X, client: own.answer(X, client).flagged, guard.copy()), flags


def protected(defense: MalProtect, world: World) -> tuple[Fresh, Any]:
    flags = defense.flagged(world.stream)
    return lambda: partial(lambda own, X, client: own.flagged(X), defense.copy()), flags


def figures(target: tuple[Fresh, Any], world: World, attacks: dict[str, Attack]) -> dict[str, float]:
    fresh, flags = target
    caught = world.victims[fresh()(world.victims, "attacker")]
    detected = flags[world.y == 1].mean() if world.y.any() else len(caught) / len(world.victims)
    found = {FALSE: flags[world.y == 0].mean(), "malware detected": detected}
    return found | {title: attack.evaded(fresh, caught, world) for title, attack in attacks.items()}


def poisoned(X: Any, detector: Detector, telling: Any) -> Any:
    """Each distinct row after the flips that raise its score most, if a few get it flagged."""
    X, columns = np.unique(X, axis=0), np.r_[np.argsort(telling)[:10], np.argsort(telling)[-20:]]
    for _ in range(10):
        rows = np.flatnonzero(detector.score(X) <= detector.threshold)
        trials = X[rows, None] ^ np.eye(X.shape[1], dtype=X.dtype)[columns]
        if len(rows):
            scores = detector.score(trials.reshape(-1, X.shape[1])).reshape(len(rows), -1)
            X[rows] = trials[np.arange(len(rows)), scores.argmax(axis=1)]
    return X[detector.score(X) > detector.threshold]


def poisoning(detector: Detector, world: World) -> dict[str, float]:
    """The first half of the stream is sent, then the poison, then the benign rows that are new."""
    rng, telling, half = np.random.default_rng(world.task.seed), leanings(world)[1], len(world.y) // 2
    guard, seen, groups = guard_of(detector, world), world.stream[:half], row_groups(world.stream)
    before = guard.answer(seen, "gateway").flagged
    unseen = world.stream[(world.y == 0) & ~np.isin(groups, groups[:half])]
    found = {"new benign rows flagged, no poison": guard.copy().answer(unseen, "gateway").flagged.mean()}
    public, changed = rng.permutation(world.grant.benign), 0
    sources = {f"{count:,} other benign rows": public[:count] for count in (100, 1000)}
    for title, X in (sources | {"the stream's own rows": world.stream[world.y == 0]}).items():
        own = guard.copy()
        own.answer(poisoned(X, detector, telling), "attacker")
        found[f"with poison made from {title}"] = own.answer(unseen, "gateway").flagged.mean()
        changed = max(changed, (own.answer(seen, "gateway").flagged != before).mean())
    return found | {"remembered rows whose verdict changed": changed}


def flushing(detector: Detector, world: World) -> dict[str, float]:
    """The malware is sent, then a flood of distinct flagged rows that are far from it, then the jumps."""
    rng, guard, memory = (
        np.random.default_rng(world.task.seed),
        guard_of(detector, world),
        world.settings.memory,
    )
    caught = world.victims[detector.score(world.victims) > detector.threshold]
    guard.answer(np.vstack([world.stream, caught]))
    found, telling, done = {}, leanings(world)[1], 0
    for count in (0, memory * 9 // 10, memory):
        while done < count:
            X = (rng.random((10_000, len(telling))) < np.where(telling > 0, 0.7, 0.05)).astype(np.uint8)
            X = X[detector.score(X) > detector.threshold][: count - done]
            done += len(guard.answer(X, "attacker").flagged)
        live = partial(lambda own, X, client: own.answer(X, client).flagged, guard.copy())
        attack = Attack(partial(jumps, added=10), opens=False)
        found[f"jumps that evade after a flood of {count:,}"] = attack.evaded(
            lambda live=live: live, caught, world
        )
    return found


def orders(detector: Detector, world: World) -> dict[str, float]:
    """What the guard adds to the false positives, by the order in which the stream arrives."""
    X, scores, every = world.stream, detector.score(world.stream), np.arange(len(world.y))
    arrivals = {
        "as recorded, or shuffled if 0/1": every,
        "shuffled": np.random.default_rng(world.task.seed).permutation(every),
        "malware first": np.argsort(-world.y, kind="stable"),
        "benign first": np.argsort(world.y, kind="stable"),
        "by falling score": np.argsort(-scores, kind="stable"),
        "sorted by value": np.lexsort(X.T[::-1]),
    }
    # A pool's score is its chance of flagging.
    found, own = {}, scores if detector.session else 1.0 * (scores > detector.threshold)
    for title, order in arrivals.items():
        added = guard_of(detector, world).answer(X[order]).flagged - own[order]
        found[title] = added[world.y[order] == 0].mean()
    return found


def standardised(detector: Detector, world: World) -> tuple[Detector, World]:
    """The same verdicts on columns of mean 0 and deviation 1, whose doublings mean little."""
    stream = (world.stream - np.nanmean(world.traffic, axis=0)) / (np.nanstd(world.traffic, axis=0) + 1e-12)
    scores = dict(zip(map(bytes, stream), detector.score(world.stream), strict=True))
    score = lambda X: np.array([scores[bytes(row)] for row in X])  # noqa: E731
    return replace(detector, score=score), replace(world, stream=stream)


def measure(name: str, world: World) -> Iterator[tuple[str, str, dict[str, float]]]:
    """A table's title, a column's, and its figures."""
    detector, attacks = plain(world), APPS if name in TABLES else FLOW
    if name in TABLES:
        yield f"{name}: {ADDED}", "as read", orders(detector, world)
    else:
        # Some captures have little malware to spare, or a cut for 1% that flags little. Both flatter a guard.
        at = np.random.default_rng(world.task.seed).integers(len(world.y), size=len(world.victims))
        whole = replace(
            world, stream=np.insert(world.stream, at, world.victims, 0), y=np.insert(world.y, at, 1)
        )
        yield f"{name}: {ADDED}", "as read", orders(detector, whole)
        yield f"{name}: {ADDED}", "cut at 0.5", orders(replace(detector, threshold=0.5), whole)
        yield f"{name}: {ADDED}", "standardised", orders(*standardised(detector, whole))
    if world.task.threat.actions:
        # Each edit of a CICFlowMeter flow recomputes some 50 formulas, so a few are walked, one at a time.
        attacks, world = dict([next(iter(FLOW.items()))]), replace(world, victims=world.victims[:10])
    yield name, "XGBoost", figures(bare(detector, world), world, attacks)
    if name == "drebin215":
        baseline = MalProtect(lambda X: detector.score(X) > detector.threshold, world.traffic, world.grant)
        for title, defense in (
            ("MalProtect", baseline.copy()),
            ("MalProtect held to 1%", baseline.held_to(FPR)),
        ):
            yield name, title, figures(protected(defense, world), world, attacks)
    yield name, "guard", figures(guarded(detector, world), world, attacks)
    if name == "drebin215":
        pieces = method_named("pieces")
        hardened = detector_of(build(world.task, Candidate(pieces, pieces.settings[0])))
        yield f"{name}: {ADDED}", "hardened", orders(hardened, world)
        yield name, "hardened", figures(bare(hardened, world), world, attacks)
        yield name, "hardened and guard", figures(guarded(hardened, world), world, attacks)
        pool = detector_of(build(world.task, Candidate(method_named("adaptive"), {})))
        yield f"{name}: {ADDED}", "adaptive pool", orders(pool, world)
        yield name, "adaptive pool alone", figures(bare(pool, world), world, attacks)
        yield name, "pool and guard", figures(guarded(pool, world), world, attacks)
        for title, defense in published(world):
            yield "the paper's defenses", title, figures(bare(defense, world), world, PAPER)
        yield "poisoning and flushing", "guard", poisoning(detector, world) | flushing(detector, world)


def missed(name: str, tables: dict[str, Any]) -> Iterator[str]:
    """The targets that one seed's figures miss."""
    for column, found in tables[f"{name}: {ADDED}"].items():
        yield from (f"over 1 point added: {column}, {row}" for row, added in found.items() if added > 0.01)
    if name == "drebin215":
        found, rivals = tables[name], tables["the paper's defenses"].values()
        for row in list(APPS)[:5]:
            if found["guard"][row] > found["XGBoost"][row] / 2:
                yield f"the guard does not halve {row}"
        for row in PAPER:
            if found["pool and guard"][row] > min(rival[row] for rival in rivals) / 2:
                yield f"the pool and guard do not halve the best defense's {row}"


def spread(shares: list[float], digits: int) -> str:
    mean, low, high = (f"{100 * pick(shares):.{digits}f}" for pick in (np.mean, min, max))
    return mean if low == high else f"{mean} ({low} to {high})"


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", nargs="+", default=[*TABLES, *CAPTURES, "ctu13-background"])
    parser.add_argument("--reach", type=float, default=1.0)
    args, misses = parser.parse_args(), []
    for name in args.only:
        (table, threat), runs = load(name), [defaultdict(dict) for _ in args.seeds]
        for seed, run in zip(args.seeds, runs, strict=True):
            world = world_of(table, threat, seed, GuardSettings(reach=args.reach))
            for title, column, found in measure(name, world):
                run[title][column] = found
            misses += [f"Missed on {name}, seed {seed}: {miss}" for miss in missed(name, run)]
        for title, columns in runs[0].items():
            print(f"\n{title}, in percent, at {time.process_time():.0f} CPU-seconds\n")
            print_row(["", *columns], header=True)
            for row in next(iter(columns.values())):
                digits = 2 if row == FALSE or ADDED in title else 1
                print_row([row, *(spread([run[title][c][row] for run in runs], digits) for c in columns)])
    print("", *misses or ["Every target is met."], sep="\n")
    return bool(misses)


if __name__ == "__main__":
    raise SystemExit(int(main()))
