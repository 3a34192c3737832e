"""Evasion and false positives behind the guard, in each of its modes.

python -m benchmarks guard-evasion [--seeds SEED ...] [--only DATA ...] [--victims N] [--reach FACTOR]
    [--baselines]

Distinct rows are split 70/30. Models are fitted on the first part and cut at 1% false positives. Of the
second, N malicious rows are kept for the attacker, and the rest, with all their repeats, are the stream
that one client sends before each attack. A row evades when any valid query for it is answered "benign".
--baselines adds MalProtect, hardened models, the published moving targets and a flood, on Drebin-215.
The exit status is 1 if a target is missed.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from xgboost import XGBClassifier

from benchmarks.peers.malprotect import MalProtect
from benchmarks.support.common import TABLES, data_folder, print_row
from benchmarks.support.guard_attacks import APPS, FLOW, PAPER, Attack, Fresh, Live, World, jumps, leanings
from redan.attacks.meter import Grant
from redan.core.arrays import to_dense
from redan.data import Labels, read_table
from redan.defenses.choice import Candidate, build, conformal_threshold
from redan.defenses.methods import method_named
from redan.defenses.pools.cuts import recut
from redan.defenses.pools.members import MemberTrainer
from redan.defenses.pools.recipes import RECIPES
from redan.defenses.task import Task
from redan.models.detector import Detector
from redan.models.forms import Lowered, Pool
from redan.models.load import as_detector
from redan.models.saved import Model
from redan.rules.choose import choose
from redan.rules.resolve import resolve
from redan.stateful import Block, Guard, GuardSettings
from redan.studies.mtd.experiments import EVALUATED
from redan.training.splits import row_groups

FPR = 0.01
FLOWS = 60_000
NARROW_FEATURES = 20
# "known" is measured for false positives only, since any edit evades it.
MODES: tuple[Block, ...] = ("none", "client", "all")
Figures = dict[str, float]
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
        {"drebin215": data_folder() / "drebin215/rules.toml", "defensedroid": "drebin"}.get(
            name, "argus+both-ends"
        ),
        table,
    )
    return replace(table, side=None, label=None), resolve(rules, table, source)


def world_of(table: Any, threat: Any, seed: int, victims: int, settings: GuardSettings) -> World:
    rng, X, y = np.random.default_rng(seed), table.X, table.y
    first, group = np.unique(row_groups(X), return_index=True, return_inverse=True)[1:]
    fitted = rng.random(len(first)) < 0.7
    kept = rng.permutation(np.flatnonzero(~fitted & (y[first] == 1)))[:victims]
    stream = np.flatnonzero(~fitted[group] & ~np.isin(group, kept))
    # Flows keep their order in time. The tables of apps are sorted by class, which no traffic is.
    stream = rng.permutation(stream) if table.zero_one.all() else stream
    train, budget = table.take(np.sort(first[fitted])), threat.budget_for(None)
    task = Task(train, threat, budget, FPR, np.arange(X.shape[1]), seed)
    grant = Grant(threat, budget, train.X[train.y == 0], None, seed)
    traffic = X[rng.permutation(np.flatnonzero(fitted[group]))]
    return World(task, grant, traffic, X[stream], y[stream], X[first[kept]], train.X[train.y == 1], settings)


def plain(world: World) -> Detector:
    (rest, reserved), table = world.task.reserved, world.task.table
    detector = as_detector(XGBClassifier(n_jobs=1).fit(table.X[rest], table.y[rest]))
    return replace(detector, threshold=conformal_threshold(detector.score(table.X[reserved]), FPR))


def published(world: World) -> Iterator[tuple[str, Detector]]:
    rest, reserved = world.task.reserved
    shop = MemberTrainer(replace(world.task, table=world.task.table.take(rest)), FPR)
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


def narrow(world: World) -> tuple[Detector, World]:
    """XGBoost on the few features that tell most, where many benign rows lie next to malicious ones."""
    columns = np.argsort(-np.abs(leanings(world)[1]))[:NARROW_FEATURES]
    table = world.task.table
    detector = as_detector(XGBClassifier(n_jobs=1).fit(table.X[:, columns], table.y))
    return detector, replace(world, stream=world.stream[:, columns], known_bad=world.known_bad[:, columns])


def guard_of(detector: Detector, world: World, block: Block) -> Guard:
    settings = replace(world.settings, block=block)
    guard = Guard(detector, settings=settings, secret=bytes([world.task.seed]), clock=float)
    if block == "known":
        guard.preload(world.known_bad)
    return guard


def alerted(detector: Detector, world: World, attacks: dict[str, Attack]) -> tuple[Figures, Figures]:
    """The default guard's figures, and the share of each attack's passing queries that raise an alert."""
    guard = guard_of(detector, world, "none")
    stream = guard.answer(world.stream, "gateway")
    counts = Counter[str]()

    def ask(own: Guard, X: Any, client: str) -> Any:
        answer = own.answer(X, client)
        counts.update(alerts=len(answer.alerts), passed=np.count_nonzero(~answer.flagged))
        return answer.flagged

    target = (lambda: partial(ask, guard.copy())), stream.flagged
    found = figures(target, world, {})
    noticed = stream.flagged.copy()
    noticed[[alert.row for alert in stream.alerts]] = True
    shares = figures((target[0], noticed), world, {})
    caught = world.victims[detector.score(world.victims) > detector.threshold]
    for title, attack in attacks.items():
        counts.clear()
        found[title] = attack.evaded(target[0], caught, world)
        shares[title] = counts["alerts"] / counts["passed"] if counts["passed"] else np.nan
    return found, shares


def guarded(detector: Detector, world: World, block: Block) -> tuple[Fresh, Any]:
    guard = guard_of(detector, world, block)
    flags = guard.answer(world.stream, "gateway").flagged
    return lambda: partial(lambda own, X, client: own.answer(X, client).flagged, guard.copy()), flags


def protected(defense: MalProtect, world: World) -> tuple[Fresh, Any]:
    flags = defense.flagged(world.stream)
    return lambda: partial(lambda own, X, client: own.flagged(X), defense.copy()), flags


def figures(target: tuple[Fresh, Any], world: World, attacks: dict[str, Attack]) -> Figures:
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


def poisoning(detector: Detector, world: World, block: Block) -> Figures:
    """The first half of the stream is sent, then the poison, then the benign rows that are new."""
    rng, telling, half = np.random.default_rng(world.task.seed), leanings(world)[1], len(world.y) // 2
    guard, seen, groups = guard_of(detector, world, block), world.stream[:half], row_groups(world.stream)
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


def flushing(detector: Detector, world: World) -> Figures:
    """The malware is sent, then a flood of distinct flagged rows that are far from it, then the jumps."""
    rng, guard, memory = (
        np.random.default_rng(world.task.seed),
        guard_of(detector, world, "all"),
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


def orders(detector: Detector, world: World, block: Block) -> Figures:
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
        added = guard_of(detector, world, block).answer(X[order]).flagged - own[order]
        found[title] = added[world.y[order] == 0].mean()
    return found


def standardised(detector: Detector, world: World) -> tuple[Detector, World]:
    """The same verdicts on columns of mean 0 and deviation 1, whose doublings mean little."""
    stream = (world.stream - np.nanmean(world.traffic, axis=0)) / (np.nanstd(world.traffic, axis=0) + 1e-12)
    scores = dict(zip(map(bytes, stream), detector.score(world.stream), strict=True))
    score = lambda X: np.array([scores[bytes(row)] for row in X])  # noqa: E731
    return replace(detector, score=score), replace(world, stream=stream)


def measure(name: str, world: World) -> Iterator[tuple[str, str, Figures]]:
    """A table's title, a column's, and its figures."""
    detector = plain(world)
    attacks = APPS if name in TABLES else FLOW
    if name in TABLES:
        setups = {"as read": (detector, world), f"{NARROW_FEATURES} features": narrow(world)}
    else:
        # Some captures have little malware to spare, or a cut for 1% that flags little. Both flatter a guard.
        at = np.random.default_rng(world.task.seed).integers(len(world.y), size=len(world.victims))
        whole = replace(
            world, stream=np.insert(world.stream, at, world.victims, 0), y=np.insert(world.y, at, 1)
        )
        setups = {
            "as read": (detector, whole),
            "cut at 0.5": (replace(detector, threshold=0.5), whole),
            "standardised": standardised(detector, whole),
        }
    # The stream is one client's, for whom "client" is the same as "all".
    for block in ("none", "known", "client") if name in TABLES else ("none", "client"):
        for title, setup in setups.items():
            yield f"{name}: {ADDED}", f"{block}, {title}", orders(*setup, block)
    if world.task.threat.actions:
        # Each edit of a CICFlowMeter flow recomputes some 50 formulas, so a few are walked, one at a time.
        attacks = dict([next(iter(FLOW.items()))])
        world = replace(world, victims=world.victims[:10])
    found, shares = alerted(detector, world, attacks)
    yield name, "none", found
    yield name, "none: alerted", shares
    for block in MODES[1:]:
        yield name, block, figures(guarded(detector, world, block), world, attacks)
    if name == "drebin215":
        for block in MODES:
            yield "poisoning", block, poisoning(detector, world, block)


def baselines(name: str, world: World) -> Iterator[tuple[str, str, Figures]]:
    """Other defenses, alone and behind a guard that blocks all."""
    detector = plain(world)
    malprotect = MalProtect(lambda X: detector.score(X) > detector.threshold, world.traffic, world.grant)
    yield name, "MalProtect", figures(protected(malprotect.copy(), world), world, APPS)
    yield name, "MalProtect held to 1%", figures(protected(malprotect.held_to(FPR), world), world, APPS)
    pieces = method_named("pieces")
    candidates = {
        "hardened": Candidate(pieces, pieces.settings[0]),
        "adaptive pool": Candidate(method_named("adaptive"), {}),
    }
    for title, candidate in candidates.items():
        defense = detector_of(build(world.task, candidate))
        yield f"{name}: {ADDED}", f"client, {title}", orders(defense, world, "client")
        yield name, title, figures(bare(defense, world), world, APPS)
        yield name, f"{title} and guard", figures(guarded(defense, world, "all"), world, APPS)
    for title, defense in published(world):
        yield "the paper's defenses", title, figures(bare(defense, world), world, PAPER)
    yield "flushing", "all", flushing(detector, world)


def missed(name: str, tables: dict[str, Any]) -> Iterator[str]:
    """The targets that one seed's figures miss."""
    for column, found in tables[f"{name}: {ADDED}"].items():
        if column.startswith("none"):
            yield from (f"the default adds flags: {column}, {row}" for row, added in found.items() if added)
    if name != "drebin215":
        return
    found = tables[name]
    for row in list(APPS)[:5]:
        for block in MODES[1:]:
            if found[block][row] > found["none"][row] / 2:
                yield f"blocking by {block} does not halve {row}"
    if rivals := tables.get("the paper's defenses"):
        for row in PAPER:
            if found["adaptive pool and guard"][row] > min(rival[row] for rival in rivals.values()) / 2:
                yield f"the pool and guard do not halve the best defense's {row}"


def spread(shares: list[float], digits: int) -> str:
    mean, low, high = (f"{100 * pick(shares):.{digits}f}" for pick in (np.mean, min, max))
    return mean if low == high else f"{mean} ({low} to {high})"


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", nargs="+", default=[*TABLES, *CAPTURES, "ctu13-background"])
    parser.add_argument("--reach", type=float, default=1.0)
    parser.add_argument("--victims", type=int, default=200)
    parser.add_argument("--baselines", action="store_true")
    args, misses = parser.parse_args(), []
    for name in args.only:
        (table, threat), runs = load(name), [defaultdict(dict) for _ in args.seeds]
        for seed, run in zip(args.seeds, runs, strict=True):
            world = world_of(table, threat, seed, args.victims, GuardSettings(reach=args.reach))
            results = list(measure(name, world))
            if args.baselines and name == "drebin215":
                results += baselines(name, world)
            for title, column, found in results:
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
