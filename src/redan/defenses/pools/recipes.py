"""The defenses that "Effectiveness of Moving Target Defenses for Adversarial Attacks in ML-based Malware
Detection" compares, with the settings of its Appendix A.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Matrix
from redan.defenses.pools import networks
from redan.defenses.pools.game import strategy
from redan.defenses.pools.workshop import FAMILIES, Member, Workshop
from redan.models.forms import Form, Pool

# DeepMTD: its students, the size of their noise, and the share that must be exceeded to agree.
STUDENTS, NOISE, AGREEMENT = 20, 0.3, 0.6
# Morphence: a generation's students and the hardened among them, its queries, and the generations built.
COMMITTEE, HARDENED, QUERIES, GENERATIONS = 4, 3, 1000, 3
LAPLACE, DROPPED = 0.05, 0.01
MTDEEP_LAYERS = ((128,), (64, 32), (100, 50), (32, 32, 16), (128, 64, 32))
# The attacker's share of queries is 1. The small remainder lets clean accuracy settle ties.
ALPHA = 1 - 1e-4
# StratDef: the clean accuracy that a member needs, unless that is within SLIP of the best, and Best's size.
ACCURATE, SLIP, BEST = 0.9, 0.05, 5
ADVERSARIAL = 0.25
TICKETS = 10_000


def deepmtd(shop: Workshop) -> Pool:
    """A row passes only where enough students agree that it is benign. Disagreement counts as flagged."""
    rng, members = shop.rng("deepmtd"), []

    def noise(values: Floats) -> Floats:
        return rng.uniform(NOISE * values.min(), NOISE * values.max(), values.shape)

    for done in range(STUDENTS):
        shop.task.progress("Training", done, STUDENTS)
        pupil = networks.student(shop.teacher, noise, shop.X, shop.y, shop.check, int(rng.integers(2**31)))
        members.append(Member(networks.form_of(pupil)))
    return _pool(members, "vote", quorum=STUDENTS - math.floor(AGREEMENT * STUDENTS + 1e-9))


def morphence(shop: Workshop) -> Pool:
    """Generations take turns. In each, the most confident student answers."""
    rng, generations = shop.rng("morphence"), []

    def noise(values: Floats) -> Floats:
        return rng.laplace(0, LAPLACE, values.shape)

    for generation in range(GENERATIONS):
        forms = []
        for place in range(COMMITTEE):
            shop.task.progress("Training", generation * COMMITTEE + place, GENERATIONS * COMMITTEE)
            X, y = _transformed(shop.X, shop.y, rng)
            pupil = networks.student(shop.teacher, noise, X, y, shop.check, int(rng.integers(2**31)))
            if place >= COMMITTEE - HARDENED:
                own = [Member(networks.form_of(pupil))]
                examples = shop.evading(own, ADVERSARIAL, f"student {generation} {place}", quick=True)
                networks.carried_on(pupil, *shop.grown(examples, ADVERSARIAL), networks.STEPS // 4)
            forms.append(networks.form_of(pupil))
        generations.append(Member(networks.most_confident(forms)))
    return _pool(generations, "turns", period=QUERIES)


def _transformed(X: Matrix, y: Any, rng: np.random.Generator) -> tuple[Matrix, Any]:
    """A bootstrap sample of each class, with a few of its active features dropped."""
    rows = np.concatenate([rng.choice(own, len(own)) for own in map(np.flatnonzero, (y, y == 0))])
    X = X[rows]
    cells = X.data if sparse.issparse(X) else X
    cells *= rng.random(cells.shape, np.float32) >= DROPPED
    return X, y[rows]


def mtdeep(shop: Workshop) -> Pool:
    """Five networks, drawn as the game against the attacks on each of them says."""
    members = []
    for done, hidden in enumerate(MTDEEP_LAYERS):
        shop.task.progress("Training", done, len(MTDEEP_LAYERS))
        network = networks.trained(shop.X, shop.y, hidden, shop.seed(f"mtdeep {done}"))
        members.append(shop.tuned(Member(networks.form_of(network))))
    chances = strategy(shop.accuracy(members), _withstood(members, shop.attacks(members)), ALPHA)[0]
    return _pool(members, "draw", chances)


def stratdef(shop: Workshop, selection: str = "variety", optimiser: str = "game") -> Pool:
    """The best members, or the best of each family, drawn by the game, by their rank, or alike."""
    members, attacked = _selected(shop, selection)
    if optimiser == "game":
        return _pool(members, "draw", strategy(shop.accuracy(members), attacked, ALPHA)[0])
    ranks = np.arange(len(members), 0, -1)
    return _pool(members, "draw", tickets=ranks if optimiser == "ranked" else None)


def voting(shop: Workshop, veto: bool) -> Pool:
    """StratDef-Variety's members. One of them flags a row under a veto, and otherwise half of them do."""
    members = _selected(shop, "variety")[0]
    return _pool(members, "vote", quorum=1 if veto else math.ceil(len(members) / 2))


def nn_at(shop: Workshop) -> Form:
    """One network, trained with examples made against the vanilla models."""
    X, y = shop.grown(shop.examples, ADVERSARIAL)
    return networks.form_of(networks.trained(X, y, (128, 64, 32), shop.seed("nn-at")))


def _selected(shop: Workshop, selection: str) -> tuple[list[Member], Floats]:
    """StratDef's members, the best first, and their accuracy under each attack."""
    accuracy = shop.accuracy(shop.candidates)
    fit = np.flatnonzero(accuracy >= min(ACCURATE, accuracy.max() - SLIP))
    members = [shop.tuned(shop.candidates[place]) for place in fit]
    attacked = _withstood(members, shop.vanilla_attacks)
    score = (1 - ALPHA) * shop.accuracy(members) + ALPHA * attacked.mean(axis=1)
    order = np.argsort(-score, kind="stable")
    if selection == "best":
        order = order[:BEST]
    else:
        families = [FAMILIES.index(members[place].family) for place in order]
        order = order[np.sort(np.unique(families, return_index=True)[1])]
    return [members[place] for place in order], attacked[order]


def _withstood(members: list[Member], attacks: list[Matrix]) -> Floats:
    return np.array([[member.flags(rows).mean() for rows in attacks] for member in members])


def _pool(
    members: list[Member],
    policy: Literal["vote", "draw", "turns"],
    chances: Floats | None = None,
    tickets: Any = None,
    **rule: int,
) -> Pool:
    """A member that would never be drawn is left out, so that no proof has to cover it."""
    if tickets is None:
        tickets = np.ones(len(members)) if chances is None else np.rint(TICKETS * chances)
    kept = np.flatnonzero(tickets)
    forms, cuts = tuple(members[k].form for k in kept), np.array([members[k].cut for k in kept])
    return Pool(forms, cuts, tickets[kept].astype(np.int64), policy, **rule)


# Each defense's name, its title, and how it is built.
RECIPES: dict[str, tuple[str, Callable[[Workshop], Form]]] = {
    "deepmtd": ("DeepMTD", deepmtd),
    "morphence": ("Morphence", morphence),
    "mtdeep": ("MTDeep", mtdeep),
    "stratdef": ("StratDef (variety, game)", stratdef),
    **{
        f"stratdef-{selection}-{optimiser}": (
            f"StratDef ({selection}, {optimiser})",
            partial(stratdef, selection=selection, optimiser=optimiser),
        )
        for selection in ("variety", "best")
        for optimiser in ("game", "ranked", "uniform")
        if (selection, optimiser) != ("variety", "game")
    },
    "majority": ("majority voting", partial(voting, veto=False)),
    "veto": ("veto voting", partial(voting, veto=True)),
    "nn-at": ("NN-AT", nn_at),
}
