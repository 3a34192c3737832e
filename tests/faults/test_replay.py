"""A result's flips, made in the library's own model as the manual says, give the result's accuracies."""

import copy
import json

import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from support.fault_models import rows

import redan

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, Y = rows(5, 200, binary=False)


def flipped(weights, flips, storage):
    weights = np.asarray(weights, np.float64)
    if storage == "float32":
        words = weights.astype(np.float32, order="C").view(np.uint32)
    else:
        top = np.abs(weights).max()
        words = np.round(weights * 127 / top).astype(np.int8, order="C").view(np.uint8)
    for flip in flips:
        words.flat[flip["index"]] ^= words.dtype.type(1 << flip["bit"])
    return (
        words.view(np.float32).astype(np.float64) if storage == "float32" else words.view(np.int8) / 127 * top
    )


def check(model, held, predict, X=X, y=Y, **options):
    """`predict` gives the labels of the model with the arrays in `held` replaced."""
    record = redan.bitflip(model, X, y, flips=3, trials=0, jobs=1, **options).record
    assert record["layout"] == "library"
    assert {own["name"]: own["shape"] for own in record["tensors"]} == {
        k: list(np.shape(v)) for k, v in held.items()
    }
    stored = {own["name"] for own in record["tensors"] if own["stored"]}
    for flips in (record["flips"], record["strongest"]):
        for count in range(len(flips) + 1):
            arrays = {
                name: flipped(part, [f for f in flips[:count] if f["tensor"] == name], record["storage"])
                if name in stored
                else part
                for name, part in held.items()
            }
            reported = flips[count - 1]["accuracy"] if count else record["baseline"]
            assert np.mean(predict(arrays) == y) == reported
    assert record["flips"][-1]["accuracy"] < record["baseline"]
    return record


@pytest.mark.parametrize("storage", ["int8", "float32"])
def test_a_linear_model_behind_a_scaler(storage):
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X * 10 + 3, Y)
    before = model[-1].coef_.copy()

    def predict(arrays):
        own = copy.deepcopy(model)
        own[-1].coef_ = arrays["coef_"]
        return own.predict(X * 10 + 3)

    record = check(model, {"coef_": before}, predict, X * 10 + 3, storage=storage, beam=3)
    assert all(flip["feature"] == f"f{flip['index']}" for flip in record["flips"])
    assert np.array_equal(model[-1].coef_, before)


@pytest.mark.parametrize("labels", [("benign", "malware"), ("normal", "attack")])
def test_a_perceptron_whichever_class_comes_first(labels):
    model = make_pipeline(
        StandardScaler(), MLPClassifier((6, 6), max_iter=60, learning_rate_init=0.02, random_state=0)
    )
    model.fit(X, np.array(labels)[Y])

    def predict(arrays):
        own = copy.deepcopy(model)
        own[-1].coefs_ = list(arrays.values())
        return own.predict(X) == labels[1]

    check(model, {f"coefs_[{k}]": part for k, part in enumerate(model[-1].coefs_)}, predict)


def test_a_kernel_svm():
    model = SVC().fit(X, Y)

    def predict(arrays):
        own = copy.deepcopy(model)
        own._dual_coef_ = -arrays["dual_coef_"]
        return own.predict(X)

    check(model, {"dual_coef_": model.dual_coef_}, predict)


def _tree_arrays(leaf, values, thresholds):
    return {"leaves": values[leaf], "thresholds": thresholds[~leaf]}


@pytest.mark.parametrize("kind", ["forest", "boosted", "histogram"])
@pytest.mark.parametrize(
    "options", [{}, {"storage": "float32", "tensor": "thresholds"}], ids=["leaves", "thresholds"]
)
def test_scikit_learns_trees(kind, options):
    model = {
        "forest": RandomForestClassifier(5, max_depth=3, random_state=0),
        "boosted": GradientBoostingClassifier(n_estimators=5, learning_rate=0.5, random_state=0),
        "histogram": HistGradientBoostingClassifier(max_iter=5, learning_rate=0.5),
    }[kind].fit(X, Y)

    def parts(own):
        if kind == "histogram":
            return [
                (n["is_leaf"] > 0, n["value"], n["num_threshold"])
                for n in (p[0].nodes for p in own._predictors)
            ]
        trees = (member.tree_ for member in np.ravel(np.array(own.estimators_, object)))
        return [(tree.children_left < 0, tree.value[:, 0, -1], tree.threshold) for tree in trees]

    def predict(arrays):
        own, rest = copy.deepcopy(model), {name: iter(part) for name, part in arrays.items()}
        for leaf, values, thresholds in parts(own):
            values[leaf] = [next(rest["leaves"]) for _ in range(leaf.sum())]
            thresholds[~leaf] = [next(rest["thresholds"]) for _ in range((~leaf).sum())]
        return own.predict_proba(X)[:, 1] > 0.5

    check(model, _tree_arrays(*map(np.concatenate, zip(*parts(model), strict=True))), predict, **options)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "sparse"])
def test_xgboost(packed):
    xgboost = pytest.importorskip("xgboost")
    given = sparse.csr_matrix(X) if packed else X
    model = xgboost.XGBClassifier(n_estimators=5, max_depth=3, n_jobs=1).fit(given, Y)
    saved = json.loads(model.get_booster().save_raw("json"))
    trees = saved["learner"]["gradient_booster"]["model"]["trees"]
    leaf = np.concatenate([tree["left_children"] for tree in trees]) < 0
    numbers = np.concatenate([tree["split_conditions"] for tree in trees]).astype(np.float32)

    def predict(arrays):
        rest = {name: iter(np.asarray(part, float).tolist()) for name, part in arrays.items()}
        for tree in trees:
            tree["split_conditions"] = [
                next(rest["leaves" if left < 0 else "thresholds"]) for left in tree["left_children"]
            ]
        return (
            xgboost.Booster({"nthread": 1}, model_file=bytearray(json.dumps(saved).encode())).inplace_predict(
                given
            )
            > 0.5
        )

    for options in ({}, {"storage": "float32", "tensor": "thresholds"}):
        check(
            model,
            _tree_arrays(leaf, numbers, numbers),
            predict,
            zeros="missing" if packed else "value",
            **options,
        )


def test_lightgbm():
    lightgbm = pytest.importorskip("lightgbm")
    model = lightgbm.LGBMClassifier(n_estimators=5, learning_rate=0.5, n_jobs=1, verbose=-1).fit(X, Y)
    lines = [
        line.partition("=")
        for line in model.booster_.model_to_string().splitlines()
        if "tree_sizes" not in line
    ]
    keys = {"leaf_value": "leaves", "threshold": "thresholds"}
    held = {
        name: np.array(" ".join(v for k, _, v in lines if k == key).split(), float)
        for key, name in keys.items()
    }

    def predict(arrays):
        rest = {name: iter(part.tolist()) for name, part in arrays.items()}
        text = (
            k + e + (" ".join(repr(next(rest[keys[k]])) for _ in v.split()) if k in keys else v)
            for k, e, v in lines
        )
        return lightgbm.Booster(model_str="\n".join(text) + "\n").predict(X, num_threads=1) > 0.5

    for options in ({}, {"storage": "float32", "tensor": "thresholds"}):
        check(model, held, predict, **options)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_torch_network_with_a_scaler_and_normalisation(outputs):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    layers = [
        nn.BatchNorm1d(6),
        nn.Linear(6, 6),
        nn.BatchNorm1d(6),
        nn.ReLU(),
        nn.BatchNorm1d(6),
        nn.Linear(6, 4),
    ]
    layers += [nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, outputs), *[nn.Sigmoid()] * (outputs == 1)]
    model, cells = nn.Sequential(*layers).double(), torch.from_numpy(X + 1)
    for _ in range(20):
        model(cells)

    def predict(arrays):
        with torch.no_grad():
            answer = torch.func.functional_call(
                model, {k: torch.from_numpy(v) for k, v in arrays.items()}, cells
            )
        return (answer[:, 0] > 0.5 if outputs == 1 else answer.argmax(axis=1)).numpy()

    model.eval()
    held = {name: part.detach().numpy() for name, part in model.named_parameters() if part.ndim == 2}
    labels = predict(held).astype(np.int8)
    check(model, held, predict, X + 1, labels)
    for name in held:
        check(model, held, predict, X + 1, labels, tensor=name)


def test_an_exported_torch_program(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn, cells = torch.nn, torch.from_numpy(X).float()
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 1), nn.Sigmoid())
    model[2].bias.data -= model[:3](cells).mean().item()
    torch.export.save(torch.export.export(model, (cells,)), tmp_path / "model.pt2")
    held = {f"p_{k}_weight": model[k].weight.detach().numpy() for k in (0, 2)}

    def predict(arrays):
        weights = {f"{k}.weight": torch.from_numpy(arrays[f"p_{k}_weight"]).float() for k in (0, 2)}
        return (torch.func.functional_call(model, weights, cells)[:, 0] > 0.5).numpy()

    check(tmp_path / "model.pt2", held, predict, y=predict(held).astype(np.int8))


@pytest.mark.filterwarnings("ignore")
def test_a_keras_network_and_its_file(tmp_path):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(6, "relu", name="hidden"), keras.layers.Dense(1, "sigmoid", name="head")]
    model = keras.Sequential([keras.Input((6,)), *layers], name="net")
    model.save(tmp_path / "model.keras")
    twin = keras.saving.load_model(tmp_path / "model.keras")
    held = {layer.kernel.path: layer.kernel.numpy() for layer in layers}

    def predict(arrays):
        for layer, part in zip(twin.layers, arrays.values(), strict=True):
            layer.kernel.assign(part)
        return twin.predict_on_batch(X)[:, 0] > 0.5

    for given in (model, tmp_path / "model.keras"):
        check(given, held, predict, y=predict(held).astype(np.int8), trust_pickle=True)


@pytest.mark.parametrize("storage", ["int8", "float32"])
def test_an_onnx_network(storage, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper, rng = onnx.helper, np.random.default_rng(0)
    held = {"first": rng.normal(size=(6, 6)).astype("f"), "second": rng.normal(size=(6, 1)).astype("f")}
    nodes = [
        helper.make_node("Gemm", ["rows", "first", "bias"], ["sums"], transB=1),
        helper.make_node("Tanh", ["sums"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "second"], ["margin"]),
        helper.make_node("Sigmoid", ["margin"], ["score"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, width])]
        for name, width in (("rows", 6), ("score", 1))
    ]

    def packed(arrays):
        named = arrays | {"bias": np.full(6, 0.1)}
        stored = [onnx.numpy_helper.from_array(part.astype("f"), name) for name, part in named.items()]
        graph = helper.make_graph(nodes, "network", *ends, stored)
        return helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
        ).SerializeToString()

    def predict(arrays):
        return runtime.InferenceSession(packed(arrays)).run(None, {"rows": X.astype("f")})[0][:, 0] > 0.5

    (tmp_path / "model.onnx").write_bytes(packed(held))
    check(tmp_path / "model.onnx", held, predict, y=predict(held).astype(np.int8), storage=storage)
