"""The guard and the adaptive moving target, against MalProtect and the published moving-target defenses.

python benchmarks/guard.py [--seeds SEED ...] [--only DATA ...]

Distinct rows are split 70/30. Models are fitted on the first part and cut at 1% false positives. Of the
second, 200 malicious rows are kept for the attacker, and the rest, with all their repeats, are the stream
that one client sends before each attack. A row evades when any valid query for it is answered "benign".
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1")

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from common import TABLES, data_folder, print_row
from xgboost import XGBClassifier

from redan.attacks.catalogue import run_attack
from redan.attacks.meter import Grant, Meter
from redan.core.arrays import to_dense
from redan.data import Labels, read_table
from redan.defenses.choice import Candidate, build, lasting_threshold, reserve
from redan.defenses.guard import Guard, GuardSettings
from redan.defenses.guard.malprotect import MalProtect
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
from redan.rules.edits import Proposals, apply
from redan.rules.resolve import resolve
from redan.studies.mtd.arena import EVALUATED
from redan.training.splits import row_groups

FPR, VICTIMS, QUERIES, TRIES, PADDING, FLOWS = 0.01, 200, 500, 20, 40, 60_000
SINGLY, CTU = 30, "ctu13/capture20110816.binetflow.gz"
FALSE = "false positives"
# A live target, from rows and a client to flags; and a way to get one that has seen the stream and no more.
Live = Callable[[Any, str], Any]
Fresh = Callable[[], Live]


@dataclass(frozen=True)
class World:
    task: Task
    grant: Grant
    # The training rows with their repeats; the held-out ones, and their labels; the attacker's malware.
    traffic: Any
    stream: Any
    y: Any
    victims: Any


def load(name: str) -> tuple[Any, Any]:
    if name == "ctu13":
        table = read_table(data_folder() / CTU)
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


def world_of(table: Any, threat: Any, seed: int) -> World:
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
    return World(
        task, grant, X[rng.permutation(np.flatnonzero(fitted[group]))], X[stream], y[stream], X[first[kept]]
    )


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
    return Guard(detector, secret=bytes([world.task.seed]), clock=float)


def guarded(detector: Detector, world: World) -> tuple[Fresh, Any]:
    guard = guard_of(detector, world)
    flags = guard.answer(world.stream, "gateway").flagged
    return lambda: partial(lambda own, X, client: own.answer(X, client).flagged, guard.copy()), flags


def protected(defense: MalProtect, world: World) -> tuple[Fresh, Any]:
    flags = defense.flagged(world.stream)
    return lambda: partial(lambda own, X, client: own.flagged(X), defense.copy()), flags


def sent(meter: Meter, steps: Iterator[Any]) -> Any:
    """Send each step's rows, until they pass. Returns which did, and at what cost."""
    cost = np.full(len(meter.X), np.inf)
    for edited in steps:
        rows = np.flatnonzero(np.isinf(cost))
        owner, column = np.nonzero((edited[rows] != meter.X[rows]) & ~np.isnan(edited[rows]))
        starts = np.searchsorted(owner, np.arange(len(rows) + 1))
        answers = meter.ask(Proposals(rows, starts, column, edited[rows][owner, column].astype(float)))
        cost[rows[answers.passed]] = answers.cost[answers.passed]
    return cost


def flipped(X: Any, value: int, count: int, merit: Any) -> Any:
    """The rows with `value` put in the `count` cells of most merit that lack it."""
    merit, X = np.where(value == X, -np.inf, merit), X.copy()
    rows, columns = np.arange(len(X))[:, None], np.argsort(-merit, axis=1, kind="stable")[:, :count]
    X[rows, columns] = np.where(np.isfinite(merit[rows, columns]), value, X[rows, columns])
    return X


def leanings(world: World) -> tuple[Any, Any]:
    """The log of each feature's share of benign rows, and how much more of the malware has it."""
    table = world.task.table
    benign, malicious = (table.X[table.y == label].mean(axis=0) for label in (0, 1))
    return np.where(world.task.threat.increase, np.log(benign + 1e-6), -np.inf), malicious - benign


def jumps(meter: Meter, world: World, added: int, removed: int = 0, walk: bool = False) -> Any:
    """The commonest benign features, then others drawn by how common they are; less the most telling."""
    rng, (common, telling) = np.random.default_rng(world.task.seed), leanings(world)
    X = flipped(meter.X, 0, removed, np.where(world.task.threat.decrease, telling, -np.inf))
    common = np.where(meter.X == 1, -np.inf, common)
    if walk:
        half = added // 2
        steps = (
            flipped(meter.X if count < half else X, 1, count + (count < half), common)
            for count in range(added + 1)
        )
        return sent(meter, steps)
    noises = (bool(turn) * rng.gumbel(size=X.shape) for turn in range(TRIES))
    return sent(meter, (flipped(X, 1, added, common + noise) for noise in noises))


def growth(meter: Meter, world: World, shares: Any) -> Any:
    """Flows that grow by these shares of what the budget buys, in a random direction of their own."""
    threat, rng = world.task.threat, np.random.default_rng(np.nan_to_num(meter.X[0]).view(np.uint8))
    most = np.where(threat.free, world.task.budget / np.maximum(threat.price, 1e-12), 0) * rng.random(
        meter.X.shape
    )
    return sent(
        meter, (meter.X + np.where(threat.integer, np.floor(share * most), share * most) for share in shares)
    )


def named(name: str, queries: int, meter: Meter, world: World) -> Any:
    """One of Redan's attacks. A claim that it never sent is sent now."""
    meter.limit, cost = queries, np.full(len(meter.X), np.inf)
    claims = run_attack(name, meter, world.grant).proposals
    meter.limit += len(claims.row)
    if name == "substitute-search":
        claims = claims.take(np.unique(claims.row, return_index=True)[1])
        claims = claims.take(np.flatnonzero(meter.ask(claims).passed))
    np.minimum.at(cost, claims.row, apply(world.task.threat, meter.X, claims).cost)
    return cost


@dataclass(frozen=True)
class Attack:
    run: Callable[[Meter, World], Any]
    # Whether the malware is first sent unedited, each query has its own account, and the budget binds.
    opens: bool = True
    accounts: bool = False
    budgeted: bool = True
    # Who sends it, and whether each of a few rows meets a target that the others have not touched.
    client: str = "attacker"
    singly: bool = False

    def evaded(self, fresh: Fresh, caught: Any, world: World) -> float:
        if self.singly:
            alone = replace(self, singly=False)
            return float(np.mean([alone.evaded(fresh, row[None], world) for row in caught[:SINGLY]]))
        live, numbers = fresh(), itertools.count()

        def target(X: Any) -> Any:
            if self.accounts:
                return np.concatenate([live(X[row : row + 1], str(next(numbers))) for row in range(len(X))])
            return live(X, self.client)

        if self.opens:
            target(caught)
        cost = self.run(Meter(target, 0.5, world.task.threat, caught, QUERIES), world)
        return float(np.mean(cost <= world.task.budget * (1 + 1e-9) if self.budgeted else np.isfinite(cost)))


PAPER = {
    "paper's black-box query attack": Attack(partial(named, "query-black", QUERIES)),
    "paper's gray-box query attack": Attack(partial(named, "query-gray", QUERIES)),
}
INFORMED = {
    "Redan's label-only attack, 100 queries": Attack(partial(named, "label-search", 100)),
    "a transferred evasion as the first query": Attack(partial(named, "substitute-search", 0), opens=False),
}
APPS = (
    PAPER
    | {
        f"{TRIES} jumps of ten edits": Attack(partial(jumps, added=10)),
        "a walk that removes a feature halfway": Attack(partial(jumps, added=9, removed=1, walk=True)),
        f"{TRIES} jumps of nine additions and a removal": Attack(partial(jumps, added=9, removed=1)),
        "gray-box, a new account for each query": Attack(
            partial(named, "query-gray", QUERIES), accounts=True
        ),
        "gray-box, through the gateway's account": Attack(
            partial(named, "query-gray", QUERIES), client="gateway"
        ),
        "gray-box, the original never sent": Attack(partial(named, "query-gray", QUERIES), opens=False),
        f"{TRIES} random paddings of {PADDING} features": Attack(
            partial(jumps, added=PADDING), budgeted=False
        ),
    }
    | INFORMED
)
WALK = partial(growth, shares=np.geomspace(1e-3, 1, 30))
FLOW = {
    "a walk of 30 growing steps": Attack(WALK, singly=True),
    "that walk through the gateway's account": Attack(WALK, singly=True, client="gateway"),
    "that walk for all rows together": Attack(WALK),
    "one jump": Attack(partial(growth, shares=[1.0])),
} | INFORMED


def figures(target: tuple[Fresh, Any], world: World, attacks: dict[str, Attack]) -> dict[str, float]:
    fresh, flags = target
    caught = world.victims[fresh()(world.victims, "attacker")]
    found = {FALSE: flags[world.y == 0].mean(), "malware detected": flags[world.y == 1].mean()}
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
        GuardSettings().memory,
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


def measure(name: str, world: World) -> Iterator[tuple[str, str, dict[str, float]]]:
    """A table's title, a column's, and its figures."""
    detector, attacks = plain(world), APPS if name in TABLES else FLOW
    yield name, "XGBoost", figures(bare(detector, world), world, attacks)
    if name == "drebin215":
        baseline = MalProtect(lambda X: detector.score(X) > detector.threshold, world.traffic, world.grant)
        for title, defense in (
            ("MalProtect", baseline.copy()),
            ("MalProtect held to 1%", baseline.held_to(FPR)),
        ):
            yield name, title, figures(protected(defense, world), world, attacks)
    order = np.argsort(-world.y, kind="stable")
    for title, target in (("XGBoost", bare), ("guard", guarded)):
        flags = target(detector, replace(world, stream=world.stream[order]))[1]
        yield "with all the malware sent first", title, {FALSE: flags[world.y[order] == 0].mean()}
    yield name, "guard", figures(guarded(detector, world), world, attacks)
    if name == "drebin215":
        pool = detector_of(build(world.task, Candidate(method_named("adaptive"), {})))
        yield name, "adaptive pool alone", figures(bare(pool, world), world, attacks)
        yield name, "pool and guard", figures(guarded(pool, world), world, attacks)
        for title, defense in published(world):
            yield "the paper's defenses", title, figures(bare(defense, world), world, PAPER)
        yield "poisoning and flushing", "guard", poisoning(detector, world) | flushing(detector, world)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", nargs="+", default=[*TABLES, "ctu13", "ctu13-background"])
    args = parser.parse_args()
    for name in args.only:
        tables: Any = defaultdict(lambda: defaultdict(list))
        table, threat = load(name)
        for seed in args.seeds:
            for title, column, found in measure(name, world_of(table, threat, seed)):
                tables[title][column].append(found)
        for title, columns in tables.items():
            print(f"\n{title}, in percent, at {time.process_time():.0f} CPU-seconds\n")
            print_row(["", *columns], header=True)
            for row in next(iter(columns.values()))[0]:
                means = (100 * np.mean([run[row] for run in runs]) for runs in columns.values())
                print_row([row, *(f"{mean:.{2 if row == FALSE else 1}f}" for mean in means)])


if __name__ == "__main__":
    main()
