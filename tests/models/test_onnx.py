import hashlib
import itertools
import warnings

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx import helper, numpy_helper
from skl2onnx import to_onnx
from sklearn import compose, ensemble, impute, linear_model, neural_network, preprocessing, svm, tree
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from support.graph_checks import assert_exact, assert_faithful
from support.parity_checks import beside_thresholds, bits, numbers, three_classes

from redan.core.errors import InputError
from redan.models.detector import NotLowerable, Options
from redan.models.load import as_detector
from redan.models.parity import checked_form

pytestmark = pytest.mark.filterwarnings("ignore")
ML = "ai.onnx.ml"
ESTIMATORS = {
    "tree": tree.DecisionTreeClassifier(random_state=0),
    "forest": ensemble.RandomForestClassifier(5, random_state=0),
    "boosting": ensemble.GradientBoostingClassifier(n_estimators=5),
    "histogram": ensemble.HistGradientBoostingClassifier(max_iter=5),
    "logistic": linear_model.LogisticRegression(),
    "hinge": linear_model.SGDClassifier(random_state=0),
    "svm": svm.LinearSVC(),
    "relu": neural_network.MLPClassifier((12, 8), max_iter=15, learning_rate_init=0.03, random_state=0),
    "tanh": neural_network.MLPClassifier(5, "tanh", max_iter=15, learning_rate_init=0.03, random_state=0),
    "scaled": make_pipeline(
        preprocessing.MinMaxScaler(), preprocessing.StandardScaler(), linear_model.LogisticRegression()
    ),
}


def exported(model, X, **options):
    return to_onnx(model, X[:1].astype(np.float32), options=options or None)


def graph(nodes, shape=(None, 3), outputs=("y",), kind=onnx.TensorProto.FLOAT, ml=3, **constants):
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    body = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("x", kind, shape)], results, tensors)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(ML, ml)]
    return helper.make_model(body, opset_imports=opsets, ir_version=10)


def assert_follows_label(model, X, is_malicious, options=Options()):  # noqa: B008
    """Redan flags the rows to which onnxruntime gives a malicious label, and those are not all or none."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    label = next(output.name for output in session.get_outputs() if "label" in output.name)
    expected = is_malicious(
        session.run([label], {session.get_inputs()[0].name: X.astype(np.float32)})[0].ravel()
    )
    assert 0 < expected.sum() < len(X)
    for given in (model, session):
        detector = as_detector(given, options)
        np.testing.assert_array_equal(detector.score(X) > detector.threshold, expected)
        np.testing.assert_array_equal(detector.public.verdicts(X), expected)


def weights(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("labels", [(0, 1), ("normal", "attack"), ("normal", "dos", "scan")], ids=str)
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_scikit_learn_exports(kind, labels):
    X, y = bits()
    y = np.array(labels)[y if len(labels) == 2 else three_classes(X, y)]
    model = clone(ESTIMATORS[kind]).fit(X, y)
    bad = model.classes_ != labels[0]
    if hasattr(model, "predict_proba"):
        expected = model.predict_proba(X)[:, bad].sum(axis=1)
    elif (values := model.decision_function(X)).ndim == 1:
        expected = values if bad[1] else -values
    else:
        expected = values[:, bad].max(axis=1) - values[:, ~bad].max(axis=1)
    detector = as_detector(exported(model, X), Options(threshold=0.5))
    assert_faithful(detector, X, expected, 0.02 if kind == "hinge" else 2e-3)
    assert detector.probability == hasattr(model, "predict_proba")
    proto = exported(model, X)
    assert_follows_label(proto, X, lambda label: label != labels[0])
    assert_faithful(as_detector(proto), X, tolerance=0.02)


def test_b10_the_class_is_chosen_by_label_in_every_wrapping(tmp_path):
    X, y = bits()
    model = clone(ESTIMATORS["forest"]).fit(X, np.array(["normal", "attack"])[y])
    for zipmap in (True, False):
        proto = exported(model, X, zipmap=zipmap)
        before, path = proto.SerializeToString(), tmp_path / "model.bin"
        path.write_bytes(before)
        for given in (proto, path, onnxruntime.InferenceSession(before), onnxruntime.InferenceSession(path)):
            assert_faithful(as_detector(given), X, model.predict_proba(X)[:, 0])
        assert proto.SerializeToString() == before


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_booster_exports_on_their_thresholds(library, classes):
    import lightgbm
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    X, y = numbers(missing=0.1)
    X = X.astype(np.float32)
    if library == "xgboost":
        model, convert = xgboost.XGBClassifier(n_estimators=5, max_depth=3), onnxmltools.convert_xgboost
    else:
        model, convert = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1), onnxmltools.convert_lightgbm
    model.fit(X, y if classes == 2 else three_classes(X, y))
    proto = convert(model, initial_types=[("x", FloatTensorType([None, 4]))])
    detector = as_detector(proto, Options(benign=("0",), threshold=0.5))
    assert_faithful(detector, X, 1 - model.predict_proba(X)[:, 0])
    assert_faithful(detector, beside_thresholds(detector, X))


def test_trees_behind_an_imputer_and_a_scaler_split_on_raw_columns():
    X, y = numbers(missing=0.1)
    steps = impute.SimpleImputer(), preprocessing.StandardScaler(), clone(ESTIMATORS["forest"])
    detector = as_detector(exported(make_pipeline(*steps).fit(X, y), X))
    assert_faithful(detector, np.vstack([X, beside_thresholds(detector, X)]))


@pytest.mark.parametrize("kind", ["forest", "logistic"])
def test_one_input_a_column(kind):
    X, y = bits()
    frame = pd.DataFrame(X[:, :4], columns=["a b", "c", "d", "e"]).astype({"c": np.int64})
    frame = frame.astype(dict.fromkeys(["a b", "d", "e"], np.float32))
    columns = compose.make_column_transformer(
        (preprocessing.StandardScaler(), ["e", "a b"]),
        ("passthrough", ["d"]),
        (preprocessing.StandardScaler(), ["c"]),
    )
    model = make_pipeline(columns, clone(ESTIMATORS[kind])).fit(frame, y)
    detector = as_detector(to_onnx(model, frame[:1]), Options().with_data(names=tuple(frame.columns)))
    assert detector.names == tuple(frame.columns)
    assert_faithful(detector, X[:, :4], model.predict_proba(frame)[:, 1])
    assert np.isnan(detector.score(np.array([[0, 0.5, 0, 0]])))


def test_a_text_input_is_scored_from_its_indicators():
    from redan.data.table import indicator

    X, y = bits()
    frame = pd.DataFrame({"size": X[:, 1].astype(np.float32), "proto": np.where(X[:, 0], "udp", "tcp")})
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), ["proto"]), remainder="passthrough"
    )
    model = make_pipeline(columns, linear_model.LogisticRegression()).fit(frame, y)
    detector = as_detector(
        to_onnx(model, frame[:1]), Options().with_data(categories={"proto": ("tcp", "udp")})
    )
    assert detector.names == ("size", indicator("proto", "tcp"), indicator("proto", "udp"))
    rows = np.column_stack([X[:, 1], 1 - X[:, 0], X[:, 0]])
    np.testing.assert_allclose(detector.score(rows), model.predict_proba(frame)[:, 1], atol=1e-6)
    assert np.isnan(detector.score(np.array([[1.0, 0, 0], [1, 1, 0]]))).tolist() == [True, False]
    assert np.isnan(detector.score(np.zeros((1, 3))))


@pytest.mark.parametrize("probability", [False, True])
def test_an_operator_with_no_lowered_form_still_scores(probability):
    X, y = bits()
    model = svm.SVC(probability=probability, random_state=0).fit(X, y)
    detector = as_detector(exported(model, X), Options(threshold=0.5))
    expected = model.predict_proba(X)[:, 1] if probability else model.decision_function(X)
    np.testing.assert_allclose(detector.score(X), expected, atol=1e-3)
    assert_follows_label(exported(model, X), X, lambda label: label == 1)
    with pytest.raises(NotLowerable, match="SVMClassifier"):
        detector.lower()


def stump(prefix, mode="BRANCH_LEQ", missing=0):
    return {
        "nodes_treeids": [0] * 3,
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [1, 0, 0],
        "nodes_values": [0.3, 0.0, 0.0],
        "nodes_modes": [mode, "LEAF", "LEAF"],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "nodes_missing_value_tracks_true": [missing, 0, 0],
        f"{prefix}_treeids": [0, 0],
        f"{prefix}_nodeids": [1, 2],
        "domain": ML,
    }


def around(*values):
    near = [
        np.nextafter(kind(v), kind(to)) for v in values for kind in (np.float32, float) for to in (-9, v, 9)
    ]
    return np.repeat(np.array([*near, 0, 1, -1, np.nan])[:, None], 3, axis=1)


@pytest.mark.parametrize("kind", [onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE])
def test_every_comparison_of_a_tree(kind):
    for mode, missing in itertools.product(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"), (0, 1)):
        leaves = {"target_ids": [0, 0], "target_weights": [-2.0, 3.0], "n_targets": 1, "base_values": [0.5]}
        node = helper.make_node(
            "TreeEnsembleRegressor", ["x"], ["y"], **stump("target", f"BRANCH_{mode}", missing), **leaves
        )
        assert_faithful(as_detector(graph([node], kind=kind)), around(0.3, float(np.float32(0.3))))


def test_the_two_class_cases_of_a_tree_classifier_are_followed_or_declined():
    followed = []
    for ids, leaves, base, transform in itertools.product(
        ([0, 0], [1, 1], [0, 1]),
        ([0.2, 0.7], [-0.2, 0.7]),
        (None, [0.1], [0.1, 0.03]),
        ("NONE", "LOGISTIC", "SOFTMAX"),
    ):
        settings = {
            "class_ids": ids,
            "class_weights": leaves,
            "base_values": base,
            "post_transform": transform,
        }
        node = helper.make_node(
            "TreeEnsembleClassifier",
            ["x"],
            ["label", "y"],
            classlabels_int64s=[0, 1],
            **stump("class"),
            **settings,
        )
        try:
            detector = as_detector(graph([node], outputs=("label", "y")), Options(threshold=0.5))
            detector.lower()
        except (NotLowerable, InputError):
            continue
        assert_faithful(detector, around(0.3))
        followed.append(ids)
    assert followed == [[0, 0]] * 12


@pytest.mark.parametrize(("targets", "transform"), [(1, 0), (1, 1), (2, 0), (2, 2)])
@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_the_tree_ensemble_operator(kind, targets, transform):
    node = helper.make_node(
        "TreeEnsemble",
        ["x"],
        ["y"],
        domain=ML,
        n_targets=targets,
        post_transform=transform,
        tree_roots=[0, 2],
        nodes_modes=numpy_helper.from_array(np.array([1, 6, 3], np.uint8)),
        nodes_featureids=[0, 1, 2],
        nodes_splits=numpy_helper.from_array(np.array([0.3, 0, 2], kind)),
        membership_values=numpy_helper.from_array(np.array([1, 2, 4.5, np.nan], kind)),
        nodes_missing_value_tracks_true=[0, 1, 1],
        nodes_truenodeids=[0, 1, 3],
        nodes_trueleafs=[1, 1, 1],
        nodes_falsenodeids=[1, 2, 4],
        nodes_falseleafs=[0, 1, 1],
        leaf_targetids=[0, targets - 1, 0, 0, targets - 1],
        leaf_weights=numpy_helper.from_array(np.array([1, -2, 4, -8, 0.5], kind)),
    )
    detector = as_detector(graph([node], kind=helper.np_dtype_to_tensor_dtype(np.dtype(kind)), ml=5))
    assert_faithful(detector, around(0.3, 1, 2, 3, 4.5))


def network(head, shape=(None, 3), units=2):
    make = helper.make_node
    nodes = [
        make("Flatten", ["x"], ["flat"], axis=(len(shape) > 1 and 1) or 0),
        make("Gemm", ["flat", "w", "b"], ["z"], transB=1, alpha=0.5, beta=2.0),
        make("BatchNormalization", ["z", "b", "b", "mean", "variance"], ["normal"]),
        make("LeakyRelu", ["normal"], ["leaky"], alpha=0.1),
        make("Dropout", ["leaky"], ["kept"]),
        make("Clip", ["kept", "", "six"], ["clipped"]),
        make("Add", ["clipped", "z"], ["skipped"]),
        make("Tanh", ["skipped"], ["curved"]),
        make("Shape", ["curved"], ["size"]),
        make("Reshape", ["curved", "size"], ["same"]),
        make("MatMul", ["same", "v"], ["logits"]),
        make(head, ["logits"], ["y"]),
    ]
    constants = {"w": weights(4, 3), "b": weights(4), "mean": weights(4, seed=1), "v": weights(4, units)}
    return graph(nodes, shape, variance=np.ones(4, np.float32), six=np.float32(0.6), **constants)


@pytest.mark.parametrize("shape", [(None, 3), (1, 3), (4, 3), (3,), (None, 1, 3)], ids=str)
@pytest.mark.parametrize(
    ("head", "units"), [("Identity", 1), ("Sigmoid", 1), ("Identity", 4), ("Softmax", 2), ("LogSoftmax", 3)]
)
def test_dense_graphs(head, units, shape):
    detector = as_detector(network(head, shape, units), Options(benign=("0",)))
    assert detector.probability == (head != "Identity") and detector.width == 3
    assert_faithful(detector, weights(25, 3, seed=2).astype(float), tolerance=0.02)


@pytest.mark.parametrize("kind", ["forest", "logistic", "tanh", "scaled"])
def test_graphs_in_float64(kind):
    X, y = bits()
    model = clone(ESTIMATORS[kind]).fit(X, y)
    detector = as_detector(to_onnx(model, X[:1], options={"zipmap": False}))
    assert_faithful(detector, X, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", ["forest", "boosting", "logistic", "relu"])
def test_audits_of_files_agree_with_brute_force(kind, classes, tmp_path):
    X, y = bits()
    model = clone(ESTIMATORS[kind]).fit(X, y if classes == 2 else three_classes(X, y))
    onnx.save(exported(model, X), path := tmp_path / "model.onnx")
    assert_exact(
        path, lambda rows: 1 - model.predict_proba(rows)[:, 0], X, 0.45, lowered=classes == 2 or None
    )


def test_an_audit_without_a_lowered_form_agrees_with_brute_force():
    X, y = bits()
    model = svm.SVC().fit(X, y)
    assert_exact(exported(model, X), model.decision_function, X, 0.0, lowered=False)


def test_a_graph_that_mixes_rows_is_declined():
    nodes = [helper.make_node("Softmax", ["x"], ["s"], axis=0), helper.make_node("MatMul", ["s", "v"], ["y"])]
    with pytest.raises(NotLowerable, match="Softmax"):
        as_detector(graph(nodes, (None, 7), v=weights(7, 1))).lower()


def test_the_digest_covers_external_weights(tmp_path):
    path, beside = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(network("Sigmoid", units=1), path)
    assert as_detector(path).digest == hashlib.sha256(path.read_bytes()).hexdigest()
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=beside.name, size_threshold=0)
    before, content = as_detector(path).digest, beside.read_bytes()
    beside.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    assert as_detector(path).digest != before


def test_external_weights_are_read_from_the_models_folder_only(tmp_path):
    proto, X = network("Sigmoid", units=1), weights(5, 3)
    expected, path = as_detector(proto).score(X), tmp_path / "inner" / "model.onnx"
    path.parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_faithful(as_detector(path), X, expected, 0.02)
    with pytest.raises(InputError, match="Pass the path"):
        as_detector(onnx.load(path, load_external_data=False))
    outside = (path.parent / "weights").rename(tmp_path / "weights")
    with pytest.raises(InputError, match="Put that file beside it"):
        as_detector(path)
    (path.parent / "link").symlink_to(outside)
    for location in ("../weights", str(outside), "link"):
        proto = onnx.load(path, load_external_data=False)
        for tensor in proto.graph.initializer:
            next(entry for entry in tensor.external_data if entry.key == "location").value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(InputError, match="outside its own folder"):
            as_detector(path)


@pytest.mark.parametrize("kind", ["boosting", "relu"])
def test_a_damaged_file_is_refused_or_stays_faithful(kind, tmp_path):
    X, y = bits(60)
    with warnings.catch_warnings(action="ignore"):
        content = exported(clone(ESTIMATORS[kind]).fit(X, y), X).SerializeToString()
    rng, path, refused = np.random.default_rng(0), tmp_path / "model.onnx", 0
    for trial in range(80):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.integers(256)
        path.write_bytes(damaged if trial % 4 else content[: rng.integers(len(content))])
        try:
            detector = as_detector(path)
            checked_form(detector, X, detector.score(X), np.ones(8, bool))
        except InputError as error:
            assert str(path) in str(error)
            refused += 1
        except NotLowerable as reason:
            assert "disagrees" not in str(reason)
    assert refused >= 20


@pytest.mark.parametrize(
    "outliers",
    [
        ensemble.IsolationForest(n_estimators=3, random_state=0),
        svm.OneClassSVM(),
        linear_model.SGDOneClassSVM(random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_an_outlier_is_flagged_with_or_without_a_threshold(outliers):
    X = weights(80, 3) + 2
    model = clone(outliers).fit(X)
    proto = to_onnx(model, X[:1], target_opset={"": 17, ML: 3})
    assert_follows_label(proto, X, lambda label: label == -1)
    scores = as_detector(proto, Options(threshold=0.1)).score(X)
    np.testing.assert_allclose(scores, -model.decision_function(X), atol=1e-4)


GRID = np.array(list(itertools.product(range(-2, 3), repeat=3)), float)


def labelled(*nodes, outputs=("label", "scores"), **constants):
    """A graph whose margin is x0 + x1 - x2, so that whole numbers tie, and whose score is its sigmoid."""
    margin = helper.make_node("MatMul", ["x", "w"], ["margin"])
    score = helper.make_node("Sigmoid", ["margin"], ["scores"])
    constants = {name: np.float32(value) for name, value in constants.items()}
    return graph([margin, score, *nodes], outputs=outputs, w=np.float32([[1], [1], [-1]]), **constants)


@pytest.mark.parametrize("outputs", [("label", "scores"), ("label",)], ids=str)
@pytest.mark.parametrize("operands", [("margin", "one"), ("one", "margin"), ("scores", "share")], ids=str)
@pytest.mark.parametrize("comparison", ["Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
def test_a_threshold_inside_the_graph_is_the_models_own(comparison, operands, outputs):
    nodes = (
        helper.make_node(comparison, operands, ["holds"]),
        helper.make_node("Cast", ["holds"], ["label"], to=7),
    )
    model = labelled(*nodes, outputs=outputs, one=1, share=0.8)
    assert_follows_label(model, GRID, lambda label: label == 1)
    assert_faithful(as_detector(model), GRID)


def test_a_label_that_also_depends_on_the_row_is_followed_without_proofs():
    nodes = [
        helper.make_node("Greater", ["margin", "one"], ["high"]),
        helper.make_node("MatMul", ["x", "first"], ["x0"]),
        helper.make_node("Less", ["x0", "two"], ["not_exempt"]),
        helper.make_node("And", ["high", "not_exempt"], ["label"]),
    ]
    model = labelled(*nodes, one=1, two=2, first=[[1], [0], [0]])
    assert_follows_label(model, GRID, lambda label: label)
    with pytest.raises(NotLowerable, match="its label"):
        as_detector(model).lower()


def test_labels_of_minus_one_and_one_from_an_unknown_source_must_be_named():
    nodes = (
        helper.make_node("Sign", ["margin"], ["sign"]),
        helper.make_node("Cast", ["sign"], ["label"], to=7),
    )
    with pytest.raises(InputError, match="--malicious"):
        as_detector(labelled(*nodes))
    for malicious in (-1, 1):
        options = Options(malicious=(str(malicious),))
        assert_follows_label(labelled(*nodes), GRID, lambda label, named=malicious: label == named, options)


@pytest.mark.parametrize("last", [0, 1])
def test_tied_classes_go_as_the_graphs_argmax_goes(last):
    nodes = [
        helper.make_node("Softmax", ["x"], ["probabilities"], axis=1),
        helper.make_node("ArgMax", ["x"], ["label"], axis=1, select_last_index=last),
    ]
    model, options = graph(nodes, outputs=("label", "probabilities")), Options(benign=("1",))
    assert_follows_label(model, GRID, lambda label: label != 1, options)
    assert_faithful(as_detector(model, options), GRID)
