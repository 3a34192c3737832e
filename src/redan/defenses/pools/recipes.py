"""DeepMTD, Morphence, MTDeep, StratDef, two kinds of voting, and an adversarially trained network.

These are the defenses that "Effectiveness of Moving Target Defenses for Adversarial Attacks in ML-based
Malware Detection" compares, with the settings of its Appendix A.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix
from redan.defenses.pools import networks
from redan.defenses.pools.members import FAMILIES, Member, MemberTrainer
from redan.models.forms import Form, Pool
from redan.training.estimators import dense_form, train_steps

# DeepMTD: its students, their uniform noise as a share of each layer's range, and the share of them that
# must be exceeded to agree.
DEEPMTD_STUDENTS = 20
DEEPMTD_NOISE = 0.3
DEEPMTD_AGREEMENT = 0.6
# Morphence: a generation's students and the adversarially trained among them, the queries that it answers,
# and the generations built.
MORPHENCE_STUDENTS = 4
MORPHENCE_HARDENED = 3
MORPHENCE_QUERIES = 1000
MORPHENCE_GENERATIONS = 3
# The scale of its students' Laplace noise, and the share of features dropped from their rows.
MORPHENCE_NOISE = 0.05
MORPHENCE_DROPOUT = 0.01
MTDEEP_LAYERS = ((128,), (64, 32), (100, 50), (32, 32, 16), (128, 64, 32))
# StratDef: a member needs this clean accuracy, or to be within the slack of the best. Its "best" selection
# has this many members.
STRATDEF_ACCURACY = 0.9
STRATDEF_SLACK = 0.05
STRATDEF_BEST = 5
# The attacker's share of queries is 1. The small remainder lets clean accuracy settle ties.
ATTACKER_SHARE = 1 - 1e-4
# The adversarial examples that a network is trained with, as a share of its rows.
ADVERSARIAL_SHARE = 0.25
# A pool holds its members' chances of being drawn as whole tickets, about this many in all.
TICKETS = 10_000


def deepmtd(trainer: MemberTrainer) -> Pool:
    """A row passes only where enough students agree that it is benign. Disagreement counts as flagged."""
    rng = trainer.rng("deepmtd")

    def noise(values: Floats) -> Floats:
        return rng.uniform(DEEPMTD_NOISE * values.min(), DEEPMTD_NOISE * values.max(), values.shape)

    members = []
    for done in range(DEEPMTD_STUDENTS):
        trainer.task.progress("Training", done, DEEPMTD_STUDENTS)
        student = networks.student(
            trainer.teacher, noise, (trainer.X, trainer.y), trainer.validation, int(rng.integers(2**31))
        )
        members.append(Member(dense_form(student)))
    return _pool(
        members, "vote", quorum=DEEPMTD_STUDENTS - math.floor(DEEPMTD_AGREEMENT * DEEPMTD_STUDENTS + 1e-9)
    )


def morphence(trainer: MemberTrainer) -> Pool:
    """Generations take turns. In each, the most confident student answers."""
    rng = trainer.rng("morphence")

    def noise(values: Floats) -> Floats:
        return rng.laplace(0, MORPHENCE_NOISE, values.shape)

    generations = []
    for generation in range(MORPHENCE_GENERATIONS):
        forms = []
        for place in range(MORPHENCE_STUDENTS):
            done = generation * MORPHENCE_STUDENTS + place
            trainer.task.progress("Training", done, MORPHENCE_GENERATIONS * MORPHENCE_STUDENTS)
            sample = _bootstrap(trainer.X, trainer.y, rng)
            student = networks.student(
                trainer.teacher, noise, sample, trainer.validation, int(rng.integers(2**31))
            )
            if place >= MORPHENCE_STUDENTS - MORPHENCE_HARDENED:
                own = [Member(dense_form(student))]
                examples = trainer.examples_against(
                    own, ADVERSARIAL_SHARE, f"student {generation} {place}", quick=True
                )
                X, y = trainer.augmented(examples, ADVERSARIAL_SHARE)
                train_steps(student, X, y, steps=networks.STEPS // 4, batch_size=networks.BATCH)
            forms.append(dense_form(student))
        generations.append(Member(networks.most_confident(forms)))
    return _pool(generations, "turns", period=MORPHENCE_QUERIES)


def _bootstrap(X: Matrix, y: Ints, rng: np.random.Generator) -> tuple[Matrix, Ints]:
    """A bootstrap sample of each class, with a few of its active features dropped."""
    rows = np.concatenate([rng.choice(own, len(own)) for own in map(np.flatnonzero, (y, y == 0))])
    X = X[rows]
    cells = X.data if sparse.issparse(X) else X
    cells *= rng.random(cells.shape, np.float32) >= MORPHENCE_DROPOUT
    return X, y[rows]


def mtdeep(trainer: MemberTrainer) -> Pool:
    """Five networks, drawn as the game against the attacks on each of them says."""
    members = []
    for done, hidden in enumerate(MTDEEP_LAYERS):
        trainer.task.progress("Training", done, len(MTDEEP_LAYERS))
        network = networks.train_network(trainer.X, trainer.y, hidden, trainer.seed(f"mtdeep {done}"))
        members.append(trainer.calibrated(Member(dense_form(network))))
    chances = strategy(
        trainer.accuracy(members), _accuracy_under_attack(members, trainer.attacks(members)), ATTACKER_SHARE
    )[0]
    return _pool(members, "draw", chances)


def stratdef(trainer: MemberTrainer, selection: str = "variety", optimiser: str = "game") -> Pool:
    """The best members, or the best of each family, drawn by the game, by their rank, or alike."""
    members, attacked = _select_members(trainer, selection)
    if optimiser == "game":
        return _pool(members, "draw", strategy(trainer.accuracy(members), attacked, ATTACKER_SHARE)[0])
    ranks = np.arange(len(members), 0, -1)
    return _pool(members, "draw", tickets=ranks if optimiser == "ranked" else None)


def voting_pool(trainer: MemberTrainer, veto: bool) -> Pool:
    """StratDef-Variety's members. One of them flags a row under a veto, and otherwise half of them do."""
    members = _select_members(trainer, "variety")[0]
    return _pool(members, "vote", quorum=1 if veto else math.ceil(len(members) / 2))


def nn_at(trainer: MemberTrainer) -> Form:
    """One network, trained with examples made against the vanilla models."""
    X, y = trainer.augmented(trainer.examples, ADVERSARIAL_SHARE)
    return dense_form(networks.train_network(X, y, (128, 64, 32), trainer.seed("nn-at")))


def _select_members(trainer: MemberTrainer, selection: str) -> tuple[list[Member], Floats]:
    """StratDef's members, the best first, and their accuracy under each attack."""
    accuracy = trainer.accuracy(trainer.candidates)
    eligible = np.flatnonzero(accuracy >= min(STRATDEF_ACCURACY, accuracy.max() - STRATDEF_SLACK))
    members = [trainer.calibrated(trainer.candidates[place]) for place in eligible]
    attacked = _accuracy_under_attack(members, trainer.vanilla_attacks)
    score = (1 - ATTACKER_SHARE) * trainer.accuracy(members) + ATTACKER_SHARE * attacked.mean(axis=1)
    order = np.argsort(-score, kind="stable")
    if selection == "best":
        order = order[:STRATDEF_BEST]
    else:
        families = [FAMILIES.index(members[place].family) for place in order]
        order = order[np.sort(np.unique(families, return_index=True)[1])]
    return [members[place] for place in order], attacked[order]


def commit(reward: Floats, gain: Floats) -> tuple[Floats, float]:
    """A Stackelberg game: the defender's best mix of rows and its value, if the attacker knows the mix.

    `reward` is the defender's and `gain` the attacker's. One linear program for each column finds the best
    mix that leaves that column the attacker's best response, so ties favour the defender.
    """
    from scipy.optimize import linprog

    rows, columns = reward.shape
    solved = [
        linprog(
            -reward[:, j],
            A_ub=(gain - gain[:, [j]]).T,
            b_ub=np.zeros(columns),
            A_eq=np.ones((1, rows)),
            b_eq=[1],
        )
        for j in range(columns)
    ]
    best = min((each for each in solved if each.success), key=lambda each: each.fun)
    return np.maximum(best.x, 0), -float(best.fun)


def strategy(clean: Floats, attacked: Floats, alpha: float) -> tuple[Floats, float]:
    """The mix of models that is most accurate when the share `alpha` of queries is the attacker's.

    `clean` is each model's accuracy, and `attacked` that of each model under each attack.
    """
    return commit((1 - alpha) * clean[:, None] + alpha * attacked, -attacked)


def _accuracy_under_attack(members: list[Member], attacks: list[Matrix]) -> Floats:
    """Members by attacks: the share of the attacked rows that each still flags."""
    return np.array([[member.flags(rows).mean() for rows in attacks] for member in members])


def _pool(
    members: list[Member],
    policy: Literal["vote", "draw", "turns"],
    chances: Floats | None = None,
    tickets: Ints | Floats | None = None,
    **rule: int,
) -> Pool:
    """The pool, with equal tickets unless they or `chances` are given. `rule` is its quorum or its period.

    A member that would never be drawn is left out, so that no proof has to cover it.
    """
    if tickets is None:
        tickets = np.ones(len(members)) if chances is None else np.rint(TICKETS * chances)
    kept = np.flatnonzero(tickets)
    forms = tuple(members[k].form for k in kept)
    cuts = np.array([members[k].cut for k in kept])
    return Pool(forms, cuts, tickets[kept].astype(np.int64), policy, **rule)


# Each defense's name, its title, and how it is built.
RECIPES: dict[str, tuple[str, Callable[[MemberTrainer], Form]]] = {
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
    "majority": ("majority voting", partial(voting_pool, veto=False)),
    "veto": ("veto voting", partial(voting_pool, veto=True)),
    "nn-at": ("NN-AT", nn_at),
}
