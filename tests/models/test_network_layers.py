"""Networks beyond ReLU layers, from PyTorch, ONNX and Keras: each conversion against its library."""

import itertools

import keras
import numpy as np
import pytest
import torch
from support.exhaustive import assert_agrees, every_row
from support.graph_checks import assert_exact, assert_faithful
from support.numeric_problems import threat_of
from torch import nn
from torch.nn import functional

import redan
from redan.core.errors import InputError
from redan.models.detector import DataFacts, Options
from redan.models.load import as_detector
from redan.search.normalisation import without_denominators
from redan.search.problem import Problem
from redan.search.units.search import UnitSearch

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH = 8
RNG = np.random.default_rng(0)
COUNTS = RNG.integers(0, 4, (40, WIDTH)).astype(float)
BITS = RNG.integers(0, 2, (40, WIDTH)).astype(float)
NAMED = Options(data=DataFacts(names=tuple(f"f{j}" for j in range(WIDTH))))


class Step(nn.Module):
    """A function of its input and of some modules."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def around(*middle):
    return nn.Sequential(nn.Linear(WIDTH, 6), *middle, nn.Linear(6, 1))


def autoencoder(error):
    coder = nn.Sequential(nn.Linear(WIDTH, 3), nn.ReLU(), nn.Linear(3, WIDTH))
    return Step(lambda x, coder: error(coder(x), x), coder)


def convolution(*after):
    return nn.Sequential(nn.Conv1d(1, 3, 3, padding=1), nn.ReLU(), *after, nn.Flatten(), nn.LazyLinear(1))


def embedded(x, table):
    return torch.cat([table(x[:, :2].long()).flatten(1), x[:, 2:6]], 1)


NETWORKS = {
    "gelu": lambda: around(nn.GELU()),
    "gelu-tanh": lambda: around(nn.GELU("tanh")),
    "silu": lambda: around(nn.SiLU()),
    "elu": lambda: around(nn.ELU(), nn.Linear(6, 6), nn.ELU(0.5), nn.Linear(6, 6), nn.SELU()),
    "softplus": lambda: around(nn.Softplus()),
    "residual": lambda: around(Step(lambda x, inner: x + inner(x).tanh(), nn.Linear(6, 6))),
    "layer-norm": lambda: around(
        nn.LayerNorm(6), nn.ReLU(), nn.Linear(6, 6), nn.LeakyReLU(0.5), nn.LayerNorm(6)
    ),
    "layer-norm-gelu": lambda: around(nn.LayerNorm(6), nn.GELU()),
    "max-pooling": lambda: convolution(nn.MaxPool1d(3, 2, 1), nn.Conv1d(3, 2, 2), nn.AdaptiveMaxPool1d(1)),
    "mean-pooling": lambda: convolution(nn.BatchNorm1d(3), nn.AvgPool1d(3, 2), nn.AdaptiveAvgPool1d(1)),
    "log1p": lambda: nn.Sequential(Step(lambda x: (x.log1p() - 0.5) / 0.7), around(nn.ReLU())),
    "embedding": lambda: nn.Sequential(Step(embedded, nn.Embedding(4, 2)), around(nn.ReLU())),
    "squared-error": lambda: autoencoder(lambda made, x: ((made - x) ** 2).mean(1)),
    "loss": lambda: autoencoder(lambda made, x: functional.mse_loss(made, x, reduction="none").sum(-1)),
    "absolute-error": lambda: autoencoder(lambda made, x: (made - x).abs().mean(1)),
    "distance": lambda: autoencoder(lambda made, x: (made - x).norm(dim=1)),
}


def network(name):
    """The module, and a function from rows to its scores."""
    torch.manual_seed(0)
    module = NETWORKS[name]().eval()
    for part in module.modules():
        if isinstance(part, nn.LayerNorm):
            nn.init.normal_(part.weight), nn.init.normal_(part.bias)

    def score(rows):
        with torch.no_grad():
            return module(as_input(name, rows)).double().numpy().ravel()

    score(COUNTS)
    return module, score


def as_input(name, rows):
    cells = torch.tensor(rows, dtype=torch.float32)
    return cells[:, None] if "pooling" in name else cells


@pytest.mark.parametrize("name", NETWORKS)
def test_pytorch_and_its_exports(name, tmp_path):
    module, score = network(name)
    # A product is a difference of squares, whose rounding is allowed for at their size.
    tolerance = 0.05 if "norm" in name else 2e-3
    assert_faithful(as_detector(module, NAMED), COUNTS, score(COUNTS), tolerance)
    for opset in (13, 20):
        path = tmp_path / f"{opset}.onnx"
        torch.onnx.export(
            module,
            (as_input(name, COUNTS),),
            path,
            input_names=["x"],
            dynamic_axes={"x": [0]},
            opset_version=opset,
            dynamo=False,
        )
        assert_faithful(as_detector(path), COUNTS, score(COUNTS), tolerance)
    torch.export.save(torch.export.export(module, (as_input(name, COUNTS),)), tmp_path / "model.pt2")
    np.testing.assert_allclose(as_detector(tmp_path / "model.pt2").score(COUNTS), score(COUNTS), atol=1e-6)


@pytest.mark.parametrize(("name", "clears"), [("layer-norm", True), ("layer-norm-gelu", False)])
def test_clearing_denominators_keeps_every_verdict(name, clears):
    module, score = network(name)
    lowered = as_detector(nn.Sequential(module, nn.Sigmoid())).lower()
    rows = RNG.normal(size=(500, WIDTH)) * RNG.choice([0.01, 1, 1000], (500, 1))
    threshold = float(np.median(lowered.score(rows)))
    cleared = without_denominators(Problem(None, score, lowered, threshold, 1.0)).lowered
    assert clears == all("rsqrt" not in layer.names for layer in cleared.form.layers)
    rows = rows[np.abs(lowered.score(rows) - threshold) > 1e-5]
    assert len(rows) > 400
    np.testing.assert_array_equal(cleared.score(rows) > threshold, lowered.score(rows) > threshold)


def test_clearing_denominators_covers_the_rounding_at_a_tie():
    """Each threshold is the library's own score for an edit, which so passes whichever way it was rounded."""
    module, score = network("layer-norm")
    lowered = as_detector(module).lower()
    entry = {"names": ["f0"], "allow": "increase", "price": 1.0, "binary": False, "integer": True}
    threat = threat_of({"default": "none", "features": [entry]}, NAMED.data.names, COUNTS)
    rng, rounded_down = np.random.default_rng(1), 0
    for scale in np.repeat([0.001, 1, 1000], 20):
        row = np.float32(rng.normal(size=(1, WIDTH)) * scale).astype(float)
        row[0, 0] = 0
        edited = row + np.eye(WIDTH)[0]
        tie = score(edited)[0]
        rounded_down += tie < lowered.score(edited)[0]
        cleared = without_denominators(Problem(threat, score, lowered, tie, 1.0, effort=0.01))
        assert cleared.lowered is not lowered
        assert cleared.lowered.score_range(edited)[0] <= tie
        assert UnitSearch(cleared)(row).lower[0] <= 1
        below = np.nextafter(tie, -np.inf)
        assert (
            without_denominators(Problem(threat, score, lowered, below, 1.0)).lowered.score_range(edited)[1]
            > below
        )
    assert rounded_down > 10


def test_a_bare_autoencoder_is_told_to_give_its_error():
    with pytest.raises(InputError, match="reconstruction error"):
        as_detector(nn.Linear(WIDTH, WIDTH), NAMED)


def keras_model(name):
    layers, rows = keras.layers, keras.Input((WIDTH,))
    if name == "autoencoder":
        made = layers.Dense(WIDTH)(layers.Dense(3, "relu")(rows))
        return keras.Model(rows, keras.ops.mean(keras.ops.square(made - rows), axis=1))
    steps = {
        "activations": [
            keras.ops.log1p,
            *(layers.Dense(4, curve) for curve in ("gelu", "silu", "elu", "softplus")),
        ],
        "layer-norm": [layers.Dense(6), layers.LayerNormalization(), layers.ReLU()],
        "convolution": [
            layers.Reshape((WIDTH, 1)),
            layers.Conv1D(3, 2, padding="same", activation="relu"),
            layers.MaxPooling1D(2, padding="same"),
            layers.AveragePooling1D(2),
            layers.GlobalMaxPooling1D(),
        ],
        "embedding": [layers.Embedding(4, 2), layers.Dense(3, "relu"), layers.GlobalAveragePooling1D()],
    }
    values = rows
    for step in steps[name]:
        values = step(values)
    return keras.Model(rows, layers.Dense(1, "sigmoid")(values))


@pytest.mark.parametrize("name", ["activations", "layer-norm", "convolution", "embedding", "autoencoder"])
def test_keras(name):
    keras.utils.set_random_seed(0)
    model = keras_model(name)
    assert_faithful(as_detector(model), COUNTS, model.predict_on_batch(COUNTS).ravel())


@pytest.mark.parametrize(
    "name", [name for name in NETWORKS if name not in ("embedding", "loss", "gelu-tanh")]
)
def test_audits_of_flips_agree_with_brute_force(name):
    module, score = network(name)
    # The middle of the widest gap among the lower scores, where rounding cannot leave a row open.
    scores = np.sort(score(every_row(WIDTH)))[20:100]
    gap = np.diff(scores).argmax()
    assert_exact(module, score, BITS, float(scores[gap : gap + 2].mean()))


def test_a_recurrent_network_is_evaded_along_its_gradient():
    """The LSTM's output rises with one weighted sum of 40 columns, so the cheapest L2 evasion is known."""
    torch.manual_seed(0)
    project, memory = nn.Linear(40, 1, bias=False), nn.LSTM(1, 1, batch_first=True, bias=False)
    nn.init.ones_(memory.weight_ih_l0)
    module = Step(lambda x, project, memory: memory(project(x)[:, None])[0][:, 0], project, memory)
    weights = project.weight.detach().double().numpy()[0]
    X = RNG.normal(size=(12, 40))
    X *= np.sign(X @ weights)[:, None]
    rules = {"combine": "l2", "features": [{"match": "f*", "allow": "both", "price": 1.0}]}
    result = redan.audit(module, X, np.ones(len(X)), rules=rules, budget=4, threshold=0.0, jobs=1)
    assert result.record["model"]["no_form"] and not result.summary["proven"]
    np.testing.assert_allclose(result.rows["upper"], X @ weights / np.linalg.norm(weights), rtol=0.03)


def audit_counts(name, columns, **entry):
    """An audit in which some of the counts can change, and the true costs over all counts from 0 to 3."""
    module, score = network(name)
    threshold = float(np.quantile(score(COUNTS), 0.3)) + 1e-3
    entry = {"names": [f"f{j}" for j in columns], "allow": "both", "price": 1.0, "binary": False} | entry
    rules = {"default": "none", "features": [entry]}
    result = redan.audit(
        module, COUNTS, np.ones(len(COUNTS)), rules=rules, budget=2, threshold=threshold, jobs=1
    )
    values = np.array(list(itertools.product(range(4), repeat=len(columns))))
    edited = np.repeat(COUNTS[:, None], len(values), axis=1)
    edited[:, :, columns] = values
    passes = score(edited.reshape(-1, WIDTH)).reshape(len(COUNTS), -1) <= threshold
    return result, np.where(passes, np.abs(edited - COUNTS[:, None]).sum(axis=2), np.inf).min(axis=1)


@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "loss"])
def test_audits_of_counts_agree_with_brute_force(name):
    result, truth = audit_counts(name, [0, 1, 2, 3], integer=True, min=0, max=3)
    assert result.record["model"]["no_form"] is None
    assert result.summary["evaded"] and result.summary["proven"]
    assert_agrees(result, truth)


@pytest.mark.parametrize(
    "name", ["gelu", "silu", "elu", "softplus", "layer-norm", "max-pooling", "log1p", "squared-error"]
)
def test_audits_of_many_real_columns_leave_no_row_open(name):
    (module, score), X, budget = network(name), COUNTS[:16], 0.7
    threshold = float(np.quantile(score(X), 0.3)) + 1e-3
    entry = {"match": "f*", "allow": "both", "price": 1.0, "binary": False, "integer": False, "min": 0}
    options = {"rules": {"features": [entry]}, "budget": budget, "threshold": threshold, "jobs": 1}
    result = redan.audit(module, X, np.ones(len(X)), **options)
    assert result.summary["evaded"] and result.summary["proven"] and not result.summary["open"]
    rng = np.random.default_rng(0)
    moves = rng.dirichlet(np.full(WIDTH, 0.1), 2000) * rng.choice([-1, 1], (2000, WIDTH))
    for row, lower in zip(X, result.rows["lower"], strict=True):
        assert lower == 0 or score(np.maximum(row + (1 - 1e-6) * lower * moves, 0)).min() > threshold


@pytest.mark.parametrize("entry", [{"min": 0, "max": 3}, {"integer": True}])
def test_an_embedded_column_that_can_leave_its_codes_gets_no_proof(entry):
    result, _ = audit_counts("embedding", [1, 2], **entry)
    assert "`integer = true`, `min = 0` and `max = 3`" in result.record["model"]["no_form"]
    assert result.summary["evaded"]
