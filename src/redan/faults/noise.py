"""Faults that nobody aims: inverted low bits, low bits overwritten at random, and random flips."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from redan.core.stats import wilson
from redan.faults.engines.base import Pass
from redan.faults.subject import Errors, Subject
from redan.faults.words import Memory, Words

# The accuracy that overwriting may cost unnoticed, and the loss that makes a random fault harmful.
UNNOTICED, HARMFUL = 0.005, 0.01


@dataclass(frozen=True)
class Noise:
    subject: Subject
    memory: Memory
    seed: int = 0
    # Like `map`, perhaps on several threads.
    spread: Callable[..., Iterator[Any]] = map

    @cached_property
    def clean(self) -> Pass:
        return self.subject.run(self.memory)

    @cached_property
    def baseline(self) -> float:
        return self.subject.accuracy(self.subject.errors(self.clean.margin))

    def _errors(self, change: Callable[[Words], Words], roles: Collection[str] | None = None) -> Errors:
        """After `change` to every tensor of these roles.

        By default that is all but thresholds, which have no spare bits: on 0/1 features, the last bit of a
        threshold of 1 decides where every 1 goes.
        """
        memory = [
            change(words)
            if words and (tensor.role in roles if roles else tensor.role != "thresholds")
            else words
            for tensor, words in zip(self.subject.engine.tensors, self.memory, strict=True)
        ]
        return self.subject.errors(self.subject.run(memory, self.clean).margin)

    def sweep(self, roles: Collection[str] | None = None) -> list[float]:
        """The accuracy with the k lowest bits of every float32 word inverted, for k from 1 to 31."""

        def inverted(count: int) -> float:
            return self.subject.accuracy(self._errors(lambda words: words.xor(2**count - 1), roles))

        return list(self.spread(inverted, range(1, 32)))

    def capacity(self, draws: int) -> dict[str, Any]:
        """How many low bits of every float32 word can be overwritten at random, in each of `draws` draws."""

        def overwritten(count: int, draw: int) -> float:
            rng = np.random.default_rng([self.seed, count, draw])
            # A word XOR random bits is as random as those bits.
            return self.subject.accuracy(
                self._errors(lambda words: words.xor(rng.integers(2**count, size=words.bits.shape)))
            )

        worst: list[float] = []
        while len(worst) < 32 and self._kept(worst, UNNOTICED) == len(worst):
            worst.append(min(self.spread(partial(overwritten, len(worst) + 1), range(draws))))
        words = sum(
            tensor.values.size for tensor in self.subject.engine.tensors if tensor.role != "thresholds"
        )
        low, lossless = self._kept(worst, UNNOTICED), self._kept(worst, 0)
        return {
            "parameters": words,
            "low_bits": low,
            "bits": low * words,
            "lossless_low_bits": lossless,
            "lossless_bits": lossless * words,
            "draws": draws,
            "baseline": self.baseline,
            "worst": worst,
        }

    def _kept(self, accuracies: Sequence[float], loss: float) -> int:
        """How many accuracies, from the first on, are within `loss` of the baseline."""
        return [*(self.baseline - accuracy <= loss + 1e-12 for accuracy in accuracies), False].index(False)

    def random(self, rate: float, trials: int) -> dict[str, Any]:
        """Each stored bit, sign bits and thresholds too, flips with the chance `rate`."""
        roles = {tensor.role for tensor in self.subject.engine.tensors}

        def trial(number: int) -> float:
            rng = np.random.default_rng([self.seed, number])

            def struck(words: Words) -> Words:
                width = 8 * words.bits.itemsize
                total = width * words.bits.size
                hit = rng.choice(total, rng.binomial(total, rate), replace=False)
                return words.flipped(*np.divmod(hit, width)) if len(hit) else words

            return self.subject.accuracy(self._errors(struck, roles))

        found = np.array(list(self.spread(trial, range(trials))))
        harmful = int((self.baseline - found > HARMFUL).sum())
        return {
            "rate": rate,
            "trials": trials,
            "expected_flips": rate * sum(8 * words.bits.nbytes for words in self.memory if words),
            "mean": float(found.mean()),
            "range": np.quantile(found, [0.025, 0.975]).tolist(),
            "harmful": harmful,
            "harmful_interval": list(wilson(harmful, trials)),
        }
