"""Untargeted fault injection: inverted low bits, low bits overwritten at random, and random bit errors."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import get_args

import numpy as np

from redan.core.stats import wilson
from redan.faults.engines.base import ForwardPass, Role
from redan.faults.quantization import Memory, StoredTensor
from redan.faults.record import RandomFaults, SpareBits
from redan.faults.search import ParallelMap
from redan.faults.target import FaultTarget

# The accuracy that overwriting may cost unnoticed, and the loss that makes a random fault harmful.
UNNOTICED_LOSS, HARMFUL_LOSS = 0.005, 0.01
# Thresholds have no spare bits: on 0/1 features, the last bit of a threshold of 1 decides where every 1 goes.
_ROLES_WITH_SPARE_BITS = frozenset(get_args(Role)) - {"thresholds"}


@dataclass(frozen=True)
class FaultInjector:
    target: FaultTarget
    memory: Memory
    seed: int = 0
    parallel_map: ParallelMap = map

    @cached_property
    def clean(self) -> ForwardPass:
        return self.target.run(self.memory)

    @cached_property
    def baseline(self) -> float:
        return self.target.accuracy(self.target.errors(self.clean.margin))

    def sweep(self, roles: Collection[Role] = _ROLES_WITH_SPARE_BITS) -> list[float]:
        """The accuracy with the k lowest bits of every float32 word inverted, for k from 1 to 31."""

        def inverted(count: int) -> float:
            return self._accuracy_after(lambda words: words.xor(2**count - 1), roles)

        return list(self.parallel_map(inverted, range(1, 32)))

    def capacity(self, draws: int) -> SpareBits:
        """How many low bits of every float32 word can be overwritten at random, in each of `draws` draws."""

        def overwritten(count: int, draw: int) -> float:
            rng = np.random.default_rng([self.seed, count, draw])
            # A word XOR random bits is as random as those bits.
            return self._accuracy_after(
                lambda words: words.xor(rng.integers(2**count, size=words.bits.shape))
            )

        worst: list[float] = []
        while len(worst) < 32 and self._run_within(worst, UNNOTICED_LOSS) == len(worst):
            worst.append(min(self.parallel_map(partial(overwritten, len(worst) + 1), range(draws))))
        tensors = self.target.engine.tensors
        parameters = sum(tensor.values.size for tensor in tensors if tensor.role in _ROLES_WITH_SPARE_BITS)
        low_bits, lossless = self._run_within(worst, UNNOTICED_LOSS), self._run_within(worst, 0)
        return {
            "parameters": parameters,
            "low_bits": low_bits,
            "bits": low_bits * parameters,
            "lossless_low_bits": lossless,
            "lossless_bits": lossless * parameters,
            "draws": draws,
            "baseline": self.baseline,
            "worst": worst,
        }

    def random(self, rate: float, trials: int) -> RandomFaults:
        """Each stored bit, sign bits and thresholds too, flips with the chance `rate`."""

        def struck(rng: np.random.Generator, words: StoredTensor) -> StoredTensor:
            total = 8 * words.bits.nbytes
            hit = rng.choice(total, rng.binomial(total, rate), replace=False)
            return words.flipped(*np.divmod(hit, 8 * words.bits.itemsize)) if len(hit) else words

        def trial(number: int) -> float:
            return self._accuracy_after(
                partial(struck, np.random.default_rng([self.seed, number])), get_args(Role)
            )

        accuracies = np.array(list(self.parallel_map(trial, range(trials))))
        harmful = int((self.baseline - accuracies > HARMFUL_LOSS).sum())
        return {
            "rate": rate,
            "trials": trials,
            "expected_flips": rate * sum(8 * words.bits.nbytes for words in self.memory if words),
            "mean": float(accuracies.mean()),
            "range": np.quantile(accuracies, [0.025, 0.975]).tolist(),
            "harmful": harmful,
            "harmful_interval": list(wilson(harmful, trials)),
        }

    def _accuracy_after(
        self, fault: Callable[[StoredTensor], StoredTensor], roles: Collection[Role] = _ROLES_WITH_SPARE_BITS
    ) -> float:
        pairs = zip(self.target.engine.tensors, self.memory, strict=True)
        memory = [fault(words) if words and tensor.role in roles else words for tensor, words in pairs]
        return self.target.accuracy(self.target.errors(self.target.run(memory, self.clean).margin))

    def _run_within(self, accuracies: Sequence[float], loss: float) -> int:
        """How many accuracies, from the first on, are within `loss` of the baseline."""
        return [*(self.baseline - accuracy <= loss + 1e-12 for accuracy in accuracies), False].index(False)
