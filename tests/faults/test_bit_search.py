from dataclasses import replace

import numpy as np
import pytest
from support.fault_models import brute_force, subject, world

from redan.faults.engines.base import Tensor
from redan.faults.quantization import StoredTensor
from redan.faults.search import BitSearch, Flip
from redan.faults.target import fault_target
from redan.models.forms import Layer, Linear, Lowered
from redan.models.saved import Model

KINDS = ("linear", "pieces", "relu", "curved", "kernel", "forest", "hmm", "blend")


def search_of(own, storage="int8", aim="accuracy", bits=None, tensors=None):
    memory = own.stored(storage)
    stored = [at for at, words in enumerate(memory) if words]
    return BitSearch(own, memory, tensors or stored, bits or (8 if storage == "int8" else 32), aim)


def test_int8_is_rounded_per_tensor_in_twos_complement():
    words = StoredTensor.of(Tensor("w", np.array([[2.0, -1.0], [0.01, -2.0]])), "int8")
    assert words.bits.view(np.int8).tolist() == [[127, -64], [1, -127]]
    assert words.flipped(3, 0).values[1, 1] == pytest.approx(-128 * 2 / 127)
    assert words.flipped(0, 7).values[0, 0] == pytest.approx(-2 / 127)
    assert words.flipped(1, 6).values[0, 1] == pytest.approx(-128 * 2 / 127)


@pytest.mark.parametrize("kind", [*KINDS, "lstm"])
def test_an_engine_computes_its_forms_margin(kind):
    model, X, y = world(kind)
    own = subject(kind)
    assert own.accuracy(own.errors(own.original.margin)) == model.score(X, y)
    assert np.allclose(np.unique(own.original.margin.round(7)), np.unique(model.lowered.score(X).round(7)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("storage", "aim", "binary"),
    [("int8", "accuracy", True), ("int8", "quiet", False), ("float32", "accuracy", False)],
)
def test_every_candidate_gets_the_damage_that_brute_force_finds(kind, storage, aim, binary):
    search = search_of(subject(kind, 1 + binary, binary), storage, aim)
    state = search.start()
    for _ in range(2 if storage == "int8" else 1):
        slow, fast = brute_force(search, state), search.estimates(state)[0]
        assert len({damage for _, damage in slow}) > 3
        assert [damage if damage > -(2**60) else None for damage in fast.tolist()] == [d for _, d in slow]
        state = search.after(state, slow[fast.argmax()][0])


@pytest.mark.parametrize("kind", ["linear", "relu", "forest"])
def test_the_next_flip_is_still_the_best_once_a_float32_weight_is_enormous(kind):
    search = search_of(subject(kind), "float32", bits=31)
    small = np.flatnonzero(np.abs(search.memory[0].values) < 1)[0]
    search = replace(search, memory=search.after(search.start(), Flip(0, small, 30)).memory)
    assert np.abs(search.memory[0].values).max() > 1e30
    most = max(damage or 0 for _, damage in brute_force(search, search.start()))
    assert search.final_damage(search.run(1).best) == most


@pytest.mark.parametrize("kind", ["linear", "relu", "forest", "hmm"])
def test_the_search_keeps_the_papers_path_and_never_does_less(kind):
    search = search_of(subject(kind, 3), bits=7)
    paths, state = search.run(3, beam=3), search.start()
    for _, margin in paths.frontier:
        state = search.after(state, max(brute_force(search, state), key=lambda pair: pair[1])[0])
        assert sum(search.target.errors(margin)) >= search.final_damage(state)
    assert paths.greedy.flips == state.flips
    assert search.final_damage(paths.best) >= search.final_damage(state)


def test_looking_ahead_breaks_a_model_on_which_no_single_flip_shows():
    # Six benign rows each turn at one flip, and lure the greedy search. Forty more turn only at the sixth.
    X = np.zeros((76, 12))
    X[:6, :6], X[6:46, 6:11], X[46:, 11] = 6 * np.eye(6), 1, 50
    y, weights = (X[:, 11] > 0).astype(np.int8), np.eye(12)[:, 11:]
    model = Model(Lowered(Linear(Layer(weights, np.array([-1.3])))), None, 0.0, "lure", probability=False)
    own = fault_target(model.detector(), X, y, (), 0.0)
    paths = search_of(own, bits=6).run(6)
    assert sum(paths.best.errors[-1]) == 6
    assert sum(own.errors(paths.frontier[-1][1])) == 40
    assert paths.fewest == 6


def test_the_quiet_aim_raises_no_false_alarm():
    search = search_of(subject("relu"), aim="quiet")
    start, *later = search.run(4).best.errors
    assert all(errors.false_alarms <= start.false_alarms for errors in later)
    assert later[-1].missed > start.missed


def test_an_lstms_output_layer_is_searched_whole_and_its_gates_by_their_true_gradient():
    own = subject("lstm")
    head = search_of(own, tensors=[2])
    assert head.estimates(head.start())[0].tolist() == [
        damage for _, damage in brute_force(head, head.start())
    ]
    values, rows, pull = list(own.original.values), np.arange(5), np.linspace(-1, 1, 5)
    for at, gradient in enumerate(own.engine.gradients(values, rows, pull)):
        for index in range(gradient.size):
            moved = [part.copy() for part in values]
            moved[at].flat[index] += 1e-6
            change = pull @ (own.engine.run(moved).margin - own.original.margin)[rows]
            assert change / 1e-6 == pytest.approx(gradient.flat[index], abs=1e-5)
    gates = search_of(own, tensors=[0, 1]).run(2).best
    assert sum(gates.errors[-1]) > sum(gates.errors[0]) + 20
