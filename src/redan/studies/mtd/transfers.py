"""The paper's transfer attacks and universal perturbations, and the traffic that mixes their examples in."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from redan.attacks.transfer import SUBSTITUTES, Examples, Strategy, examples, substitute
from redan.attacks.universal import everywhere, optimised, reused
from redan.core.arrays import Bools, Ints, Matrix
from redan.core.spool import join_rows
from redan.defenses.pools.cuts import flag_chance
from redan.models.forms import Lowered
from redan.rules.edits import Proposals, apply
from redan.studies.mtd.arena import Arena, Figure, Target, mean
from redan.training.metrics import Metrics, auc

THETA, THETAS = 0.75, (0.25, 0.5, 0.75, 1.0)
# The most rows of a synthetic set, as in the paper.
SYNTHETIC = 1500
INTENSITIES, TRAFFIC = (0.1, 0.3, 0.5, 0.7, 0.9), 1000
BASELINES: dict[Strategy, str] = {"single-dnn": "Single DNN", "ensemble-dnn": "Ensemble DNN"}


class Transfers:
    def __init__(self, arena: Arena) -> None:
        self.arena, self.grant = arena, arena.grant(arena.parts.train, arena.unlimited)
        # Defenses often give a small set the same labels, and the strategies share a network.
        self.models: dict[tuple[bytes, bytes, str], Lowered] = {}
        self.made: dict[tuple[bytes, bytes, str], Examples] = {}

    def substitutes(self, rows: Ints, labels: Bools, strategy: Strategy) -> list[Lowered]:
        keys = [(rows.tobytes(), labels.tobytes(), repr(recipe)) for recipe in SUBSTITUTES[strategy]]
        for key, recipe in zip(keys, SUBSTITUTES[strategy], strict=True):
            if key not in self.models:
                self.models[key] = substitute(self.arena.X[rows], labels, *recipe, self.arena.seed)
        return [self.models[key] for key in keys]

    def examples(self, rows: Ints, labels: Bools, strategy: Strategy = "diverse") -> Examples:
        """None can be made where the rows all got one label."""
        key = (rows.tobytes(), labels.tobytes(), strategy)
        if key not in self.made:
            models = self.substitutes(rows, labels, strategy) if len(np.unique(labels)) == 2 else []
            self.made[key] = examples(models, self.grant, self.arena.victims)
        return self.made[key]

    def gray(self, percent: int = 100, strategy: Strategy = "diverse") -> Examples:
        rows = self.arena.parts.train[: len(self.arena.parts.train) * percent // 100]
        return self.examples(rows, self.arena.y[rows] == 1, strategy)

    @cached_property
    def universal(self) -> Proposals:
        rows, arena = self.arena.parts.train, self.arena
        flips = optimised(
            self.substitutes(rows, arena.y[rows] == 1, "diverse"), self.grant, self.grant.malicious
        )
        return everywhere(self.grant, arena.victims, *flips)

    def rates(self, target: Target, tried: Proposals) -> tuple[float, float, float]:
        """The paper's evasion rate, ours, and the repeat evasion rate of the examples that passed."""
        arena = self.arena
        caught = target.detector.score(arena.victims) > target.threshold
        ours = mean(np.isfinite(arena.costs(target, arena.victims, tried))[caught])
        if not len(tried.row):
            return np.nan, ours, np.nan
        edited = apply(arena.threat, arena.victims, tried).X
        passed = target.live(arena.seed)(edited) <= target.threshold
        return mean(passed), ours, mean(1 - flag_chance(target.detector, edited, target.threshold)[passed])

    def figures(self, name: str, target: Target) -> Iterator[Figure]:
        arena = self.arena
        rows = arena.parts.synthetic[:SYNTHETIC]
        labels = target.live(arena.seed)(arena.X[rows]) > target.threshold

        def both(table: str, column: str, tried: Proposals) -> Iterator[Figure]:
            papers, ours, _ = self.rates(target, tried)
            yield table, name, column, papers
            yield table, name, f"{column}, ours", ours

        black, gray = self.examples(rows, labels), self.gray()
        yield from both("black", "diverse", black.reaching(THETA))
        for strategy, title in BASELINES.items():
            yield from both("black", title, self.examples(rows, labels, strategy).proposals)
        for theta in THETAS:
            yield from both("theta", f"Θ {theta:g}", black.reaching(theta))
        for size in (size for size in arena.size.synthetic if size < len(rows)):
            yield from both("size", f"{size} rows", self.examples(rows[:size], labels[:size]).reaching(THETA))
        yield from both("size", "all rows", black.reaching(THETA))
        for theta in (THETA, 0.25):
            yield from both("gray", f"Θ {theta:g}", gray.reaching(theta))
        yield from both("gray", BASELINES["single-dnn"], self.gray(strategy="single-dnn").proposals)
        for percent in (*arena.size.training, 100):
            yield from both("training", f"{percent}%", self.gray(percent).reaching(THETA))
        yield from both("universal", "reused", reused(gray.reaching(THETA)))
        yield from both("universal", "optimised", self.universal)
        for column, made in (("black-box transfer", black), ("gray-box transfer", gray)):
            yield "repeat", name, column, self.rates(target, made.reaching(THETA))[2]
        yield from self._under_traffic(name, target)

    def _under_traffic(self, name: str, target: Target) -> Iterator[Figure]:
        arena, rng = self.arena, np.random.default_rng(self.arena.seed)
        tried, test = self.gray().reaching(THETA), arena.parts.test
        if not len(tried.row):
            return
        adversarial = apply(arena.threat, arena.victims, tried).X
        for intensity in INTENSITIES:
            each = round(TRAFFIC * (1 - intensity) / 2)
            plain = np.concatenate([rng.choice(test[arena.y[test] == label], each) for label in (0, 1)])
            X = join_rows(
                [arena.X[plain], adversarial[rng.integers(len(tried.row), size=TRAFFIC - 2 * each)]]
            )
            order = rng.permutation(TRAFFIC)
            for metric, value in metrics(target, X[order], order >= each, arena.seed).items():
                yield metric, name, f"q {intensity:g}", value


def metrics(target: Target, X: Matrix, y: Bools, seed: int) -> dict[str, float]:
    """From one live answer a row. The AUC is that of the scores, which for a pool take few values."""
    counts = Metrics.of(y, target.live(seed)(X), target.threshold)
    return {
        "accuracy": (counts.caught + counts.benign - counts.false_alarms) / len(y),
        "F1": counts.f1,
        "AUC": auc(y, target.detector.score(X)),
        "false positives": counts.false_positives,
    }
