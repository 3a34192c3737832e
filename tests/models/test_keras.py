import importlib

import keras
import numpy as np
import pytest
from keras import layers
from support.graph_checks import assert_exact, assert_faithful

from redan.core.errors import InputError
from redan.models.detector import NotLowerable, Options
from redan.models.load import as_detector

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.random.default_rng(0).integers(0, 2, (40, 6)).astype(float)


def network(*head):
    keras.utils.set_random_seed(0)
    normal = layers.BatchNormalization(moving_mean_initializer="random_normal")
    hidden = [layers.Normalization(mean=0.4, variance=2), layers.Dense(5), normal, layers.LeakyReLU()]
    return keras.Sequential([keras.Input((6,)), *hidden, layers.Dropout(0.5), layers.Dense(4, "relu"), *head])


@pytest.mark.parametrize(
    ("units", "activation"), [(1, None), (1, "sigmoid"), (2, None), (2, "softmax"), (3, "softmax")]
)
def test_every_head_as_an_object_and_as_a_file(units, activation, tmp_path):
    model = network(layers.Dense(units, activation))
    answer = model.predict(X, verbose=0)
    expected = answer[:, 0] if units == 1 else 1 - answer[:, 0] if activation else answer[:, 1] - answer[:, 0]
    detector = as_detector(model.train(), Options(benign=("0",), threshold=0.5))
    assert detector.probability == bool(activation)
    assert_faithful(detector, X, expected)
    np.testing.assert_allclose(detector.public.scores(X), expected, atol=1e-5)
    assert all(module.training for module in model.modules())
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    assert_faithful(as_detector(tmp_path / "model.onnx", Options(benign=("0",), threshold=0.5)), X, expected)


def test_branches_of_a_functional_model():
    rows = keras.Input((6,))
    hidden = layers.Dense(4, "relu")(rows)
    both = layers.Concatenate()([hidden + layers.Dense(4, "relu")(hidden), rows])
    model = keras.Model(rows, layers.Dense(1, "sigmoid")(both))
    assert_faithful(as_detector(model), X, model.predict(X, verbose=0)[:, 0])


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_its_own_files_open_only_when_trusted(suffix, tmp_path):
    model = network(layers.Dense(1, "sigmoid"))
    model.save(tmp_path / f"model{suffix}")
    path = (tmp_path / f"model{suffix}").rename(tmp_path / "model.bin")
    with pytest.raises(InputError, match=r"onnx.*--trust-pickle"):
        as_detector(path)
    assert_faithful(as_detector(path, Options(trust_pickle=True)), X, model.predict(X, verbose=0)[:, 0])


def test_a_missing_backend_is_named(tmp_path, monkeypatch):
    def without_backend(name, package=None, real=importlib.import_module):
        if name == "keras":
            raise ModuleNotFoundError("No module named 'tensorflow'")
        return real(name, package)

    network(layers.Dense(1, "sigmoid")).save(tmp_path / "model.keras")
    monkeypatch.setattr(importlib, "import_module", without_backend)
    with pytest.raises(InputError, match=r"tensorflow.*KERAS_BACKEND"):
        as_detector(tmp_path / "model.keras", Options(trust_pickle=True))


def test_an_audit_agrees_with_brute_force():
    model = network(layers.Dense(1, "sigmoid"))

    def score(rows):
        return model.predict_on_batch(rows)[:, 0]

    assert_exact(model, score, X, float(np.quantile(score(X), 0.3)) + 1e-3)


def branching(x):
    return x if keras.ops.max(x) < 1e9 else -x


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.Lambda(branching, lambda shape: shape), "Lambda"),
        (lambda: layers.Dense(3, branching), "activation"),
        (lambda: layers.Dense(3, "hard_shrink"), "operator"),
        (lambda: layers.Dense(3, dtype="mixed_bfloat16"), "bfloat16"),
    ],
)
def test_what_an_export_could_miss_is_declined_and_still_scores(make, reason):
    model = network(make(), layers.Dense(1, "sigmoid"))
    detector = as_detector(model)
    np.testing.assert_allclose(detector.score(X), model.predict(X, verbose=0)[:, 0], atol=1e-3)
    with pytest.raises(NotLowerable, match=reason):
        detector.lower()
