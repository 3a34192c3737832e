"""Transfer attacks and universal perturbations of the paper "Effectiveness of Moving Target Defenses".

The attacker trains substitute models, crafts examples that evade them, and sends those to the defense. A
black-box attacker learns from rows that the defense labelled; a gray-box one has the training rows.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from redan.attacks.transfer import SUBSTITUTES, Examples, Strategy, examples, substitute
from redan.attacks.universal import greedy_flip_set, propose_for_each_row, shared_flip_sets
from redan.core.arrays import Bools, Ints, Matrix
from redan.core.spool import join_rows
from redan.defenses.pools.cuts import flag_chance
from redan.models.forms import Lowered
from redan.rules.edits import Proposals, apply
from redan.studies.harness import Figure, mean
from redan.studies.mtd.testbed import DefenseTarget, MtdTestbed
from redan.training.metrics import Metrics, auc

# The share of the substitutes that an example must evade to be sent: the paper's choice, and those tried.
_THETA = 0.75
_THETAS = (0.25, 0.5, 0.75, 1.0)
# The most rows of a synthetic set, as in the paper.
_MAX_SYNTHETIC = 1500
# The queries in a sample of traffic, and the shares of them that are adversarial.
_TRAFFIC = 1000
_INTENSITIES = (0.1, 0.3, 0.5, 0.7, 0.9)
_BASELINES: dict[Strategy, str] = {"single-dnn": "Single DNN", "ensemble-dnn": "Ensemble DNN"}


class TransferExperiments:
    """Caches substitutes and examples, since defenses often give the attacker's rows the same labels."""

    def __init__(self, testbed: MtdTestbed) -> None:
        self.testbed = testbed
        self.knowledge = testbed.knowledge(testbed.split.train, testbed.unlimited)
        self._cached_models: dict[tuple[bytes, bytes, str], Lowered] = {}
        self._cached_examples: dict[tuple[bytes, bytes, str], Examples] = {}

    def _substitutes(self, rows: Ints, labels: Bools, strategy: Strategy) -> Iterator[Lowered]:
        for recipe in SUBSTITUTES[strategy]:
            key = (rows.tobytes(), labels.tobytes(), repr(recipe))
            if key not in self._cached_models:
                self._cached_models[key] = substitute(
                    self.testbed.X[rows], labels, *recipe, self.testbed.seed
                )
            yield self._cached_models[key]

    def _examples(self, rows: Ints, labels: Bools, strategy: Strategy = "diverse") -> Examples:
        """Examples that evade substitutes trained on these rows. There are none if all rows got one label."""
        key = (rows.tobytes(), labels.tobytes(), strategy)
        if key not in self._cached_examples:
            models = list(self._substitutes(rows, labels, strategy)) if len(np.unique(labels)) == 2 else []
            self._cached_examples[key] = examples(models, self.knowledge, self.testbed.victims)
        return self._cached_examples[key]

    def _gray_examples(self, percent: int = 100, strategy: Strategy = "diverse") -> Examples:
        train = self.testbed.split.train
        rows = train[: len(train) * percent // 100]
        return self._examples(rows, self.testbed.y[rows] == 1, strategy)

    @cached_property
    def _universal(self) -> Proposals:
        """One set of flips, optimised on the gray-box substitutes and applied to every victim."""
        rows = self.testbed.split.train
        models = list(self._substitutes(rows, self.testbed.y[rows] == 1, "diverse"))
        flips = greedy_flip_set(models, self.knowledge, self.knowledge.malicious)
        return propose_for_each_row(self.knowledge, self.testbed.victims, *flips)

    def _rates(self, target: DefenseTarget, sent: Proposals) -> tuple[float, float, float]:
        """The share of examples that pass (the paper's rate), the share of detected malware evaded (ours),
        and the chance that an example which passed passes again."""
        victims = self.testbed.victims
        detected = target.detector.score(victims) > target.threshold
        ours = mean(np.isfinite(self.testbed.costs(target, victims, sent))[detected])
        if not len(sent.row):
            return np.nan, ours, np.nan
        edited = apply(self.testbed.threat, victims, sent).X
        passed = target.live(self.testbed.seed)(edited) <= target.threshold
        return mean(passed), ours, mean(1 - flag_chance(target.detector, edited, target.threshold)[passed])

    def figures(self, name: str, target: DefenseTarget) -> Iterator[Figure]:
        rows = self.testbed.split.synthetic[:_MAX_SYNTHETIC]
        labels = target.live(self.testbed.seed)(self.testbed.X[rows]) > target.threshold
        black = self._examples(rows, labels)
        gray = self._gray_examples()

        def evasion(table: str, column: str, sent: Proposals) -> Iterator[Figure]:
            papers, ours, _ = self._rates(target, sent)
            yield table, name, column, papers
            yield table, name, f"{column}, ours", ours

        yield from evasion("black", "diverse", black.evading(_THETA))
        for strategy, title in _BASELINES.items():
            yield from evasion("black", title, self._examples(rows, labels, strategy).proposals)
        for theta in _THETAS:
            yield from evasion("theta", f"Θ {theta:g}", black.evading(theta))
        for count in self.testbed.size["synthetic"]:
            if count < len(rows):
                from_fewer = self._examples(rows[:count], labels[:count])
                yield from evasion("size", f"{count} rows", from_fewer.evading(_THETA))
        yield from evasion("size", "all rows", black.evading(_THETA))
        for theta in (_THETA, min(_THETAS)):
            yield from evasion("gray", f"Θ {theta:g}", gray.evading(theta))
        yield from evasion(
            "gray", _BASELINES["single-dnn"], self._gray_examples(strategy="single-dnn").proposals
        )
        for percent in (*self.testbed.size["training"], 100):
            yield from evasion("training", f"{percent}%", self._gray_examples(percent).evading(_THETA))
        yield from evasion("universal", "reused", shared_flip_sets(gray.evading(_THETA)))
        yield from evasion("universal", "optimised", self._universal)
        for column, made in (("black-box transfer", black), ("gray-box transfer", gray)):
            yield "repeat", name, column, self._rates(target, made.evading(_THETA))[2]
        yield from self._in_traffic(name, target, gray.evading(_THETA))

    def _in_traffic(self, name: str, target: DefenseTarget, sent: Proposals) -> Iterator[Figure]:
        """The defense's metrics on adversarial examples mixed with clean test rows, half of them benign."""
        if not len(sent.row):
            return
        testbed = self.testbed
        rng = np.random.default_rng(testbed.seed)
        test = testbed.split.test
        adversarial = apply(testbed.threat, testbed.victims, sent).X
        for intensity in _INTENSITIES:
            per_class = round(_TRAFFIC * (1 - intensity) / 2)
            clean = np.concatenate(
                [rng.choice(test[testbed.y[test] == label], per_class) for label in (0, 1)]
            )
            drawn = rng.integers(len(sent.row), size=_TRAFFIC - len(clean))
            X = join_rows([testbed.X[clean], adversarial[drawn]])
            order = rng.permutation(_TRAFFIC)
            # The benign rows come first in X.
            for metric, value in live_metrics(target, X[order], order >= per_class, testbed.seed).items():
                yield metric, name, f"q {intensity:g}", value


def live_metrics(target: DefenseTarget, X: Matrix, y: Bools, seed: int) -> dict[str, float]:
    """From one live answer a row. The AUC is that of the scores, which for a pool take few values."""
    counts = Metrics.of(y, target.live(seed)(X), target.threshold)
    return {
        "accuracy": (counts.caught + counts.benign - counts.false_alarms) / len(y),
        "F1": counts.f1,
        "AUC": auc(y, target.detector.score(X)),
        "false positives": counts.false_positives,
    }
