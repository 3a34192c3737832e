from dataclasses import replace

import numpy as np
import pytest
from support.fault_models import subject, world

from redan.core.stats import wilson
from redan.faults.injection import FaultInjector
from redan.faults.sensitivity import FACTORS, shifts


def accuracy_with(weights):
    model, X, y = world("linear")
    with np.errstate(all="ignore"):
        margin = X @ weights.astype(np.float64)[:, 0] + model.lowered.form.layer.bias
    return np.mean(np.where(y == 1, margin > model.threshold, margin <= model.threshold))


def test_the_sweep_inverts_the_low_bits_of_clean_weights():
    own = subject("linear")
    words = own.engine.tensors[0].values.astype(np.float32).view(np.uint32)
    expected = [accuracy_with((words ^ np.uint32(2**k - 1)).view(np.float32)) for k in range(1, 31)]
    assert FaultInjector(own, own.stored("float32")).sweep()[:30] == expected
    assert min(expected) < expected[0] - 0.2


def test_capacity_ends_at_the_first_count_of_bits_that_costs_half_a_point():
    own = subject("relu")
    found = FaultInjector(own, own.stored("float32")).capacity(10)
    losses = found["baseline"] - np.array(found["worst"])
    assert 10 < found["lossless_low_bits"] <= found["low_bits"] == len(losses) - 1 < 24
    assert (losses[:-1] <= 0.005).all() and losses[-1] > 0.005
    assert found["bits"] == found["low_bits"] * (6 * 4 + 4 * 3 + 3)


def test_thresholds_are_no_part_of_a_forests_capacity():
    own = subject("forest")
    assert FaultInjector(own, own.stored("float32")).capacity(2)["parameters"] == 16


def test_random_faults_strike_each_bit_at_the_given_rate():
    own = subject("linear")
    noise, seen = FaultInjector(own, own.stored("int8")), []

    class Watched(type(own)):
        def run(self, memory, near=None):
            seen.append(np.unpackbits(memory[0].bits ^ noise.memory[0].bits))
            return super().run(memory, near)

    watched = Watched(own.engine, own.malicious, own.benign, own.cutoff, own.names)
    found = replace(noise, target=watched).random(0.1, 400)
    assert np.mean(seen, axis=0) == pytest.approx(0.1, abs=0.06)
    assert found["expected_flips"] == pytest.approx(4.8)
    assert found["range"][0] < found["mean"] < found["range"][1]
    assert 0 < found["harmful"] < 400 and found["harmful_interval"] == list(wilson(found["harmful"], 400))
    assert found == noise.random(0.1, 400)


@pytest.mark.parametrize("at", range(4))
def test_proportional_sensitivity_is_that_of_scaling_an_entry_and_renormalising(at):
    own = subject("hmm")
    counts, before = own.malicious, own.original
    fast = shifts(own, at, counts)
    for index, column in np.ndindex(fast.shape):
        values = [part.copy() for part in before.values]
        values[at].flat[index] *= FACTORS[column]
        change = own.engine.run(values).cache[at // 2] - before.cache[at // 2]
        assert fast[index, column] == pytest.approx(np.average(change, weights=counts), abs=1e-6)
    assert np.abs(fast).max() > 0.01
