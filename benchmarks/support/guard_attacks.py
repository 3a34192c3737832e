"""The attackers of the guard's benchmark."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from redan.attacks.catalogue import run_attack
from redan.attacks.meter import Grant, Meter
from redan.defenses.task import Task
from redan.rules.edits import Proposals, apply
from redan.stateful import GuardSettings

QUERIES, TRIES, PADDING, SINGLY = 500, 20, 40, 30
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
    # The malicious training rows, which a guard that blocks known rows is given.
    known_bad: Any
    settings: GuardSettings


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
            X = X[:, : caught.shape[1]]
            if self.accounts:
                return np.concatenate([live(X[row : row + 1], str(next(numbers))) for row in range(len(X))])
            return live(X, self.client)

        if self.opens:
            target(caught)
        rows = np.pad(caught, ((0, 0), (0, world.task.threat.actions)))
        cost = self.run(Meter(target, 0.5, world.task.threat, rows, QUERIES), world)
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
