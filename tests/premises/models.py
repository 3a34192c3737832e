"""Small models of every library, in the wrappers that people use, each with its owner's own `predict`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn import (
    calibration,
    compose,
    ensemble,
    impute,
    linear_model,
    model_selection,
    naive_bayes,
    neighbors,
    neural_network,
    pipeline,
    preprocessing,
    svm,
    tree,
)

from premises.data import (
    CONTAINERS,
    FILES,
    FRAMES,
    LABELS,
    NUMERIC_CELLS,
    TEXT,
    TEXT_CELLS,
    Data,
    draw_data,
    pick,
)

BINARY_LABELS = [name for name, classes in LABELS.items() if len(classes) == 2]
NUMBERED_LABELS = ("0/1", "0/1", "many numbers")
ANY_LABELS = ("0/1", "0/1", *LABELS)


@dataclass(frozen=True)
class Setup:
    description: str
    data: Data
    # What the owner gives to Redan: an object, a function or a path.
    model: object
    # From the rows in the owner's container to whether the owner's deployed model flags each.
    flags: Callable


def _xgboost(seed, **settings):
    from xgboost import XGBClassifier

    return XGBClassifier(n_estimators=4, max_depth=3, n_jobs=1, random_state=seed, **settings)


def _lightgbm(seed):
    from lightgbm import LGBMClassifier

    return LGBMClassifier(
        n_estimators=4,
        num_leaves=6,
        learning_rate=0.5,
        min_child_samples=5,
        min_data_per_group=5,
        n_jobs=1,
        verbose=-1,
        random_state=seed,
    )


def _catboost(seed, **settings):
    from catboost import CatBoostClassifier

    return CatBoostClassifier(
        iterations=4,
        depth=3,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
        random_seed=seed,
        **settings,
    )


def _histogram(seed):
    return ensemble.HistGradientBoostingClassifier(
        max_iter=4, learning_rate=0.5, min_samples_leaf=5, random_state=seed
    )


SCIKIT = {
    "logistic": lambda seed: linear_model.LogisticRegression(max_iter=30),
    "linear svm": lambda seed: svm.LinearSVC(max_iter=100, random_state=seed),
    "ridge": lambda seed: linear_model.RidgeClassifier(),
    "tree": lambda seed: tree.DecisionTreeClassifier(max_depth=4, random_state=seed),
    "forest": lambda seed: ensemble.RandomForestClassifier(4, random_state=seed),
    "extra trees": lambda seed: ensemble.ExtraTreesClassifier(4, max_depth=5, random_state=seed),
    "boosting": lambda seed: ensemble.GradientBoostingClassifier(
        n_estimators=3, learning_rate=0.5, random_state=seed
    ),
    "adaboost": lambda seed: ensemble.AdaBoostClassifier(n_estimators=4, random_state=seed),
    "histogram": _histogram,
    "mlp": lambda seed: neural_network.MLPClassifier(5, solver="lbfgs", max_iter=20, random_state=seed),
    "kernel svm": lambda seed: svm.SVC(max_iter=2000),
    "neighbours": lambda seed: neighbors.KNeighborsClassifier(4),
    "naive bayes": lambda seed: naive_bayes.GaussianNB(),
}
OUTLIER_DETECTORS = {
    "isolation forest": lambda seed: ensemble.IsolationForest(
        n_estimators=3, contamination=0.3, random_state=seed
    ),
    "one-class svm": lambda seed: svm.OneClassSVM(nu=0.3, max_iter=2000),
}
BOOSTERS = {"xgboost": _xgboost, "lightgbm": _lightgbm, "catboost": _catboost}
ESTIMATORS = SCIKIT | OUTLIER_DETECTORS | BOOSTERS
READ_NAN = {"tree", "forest", "extra trees", "histogram", *BOOSTERS}
SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.RobustScaler,
    preprocessing.MaxAbsScaler,
)
WRAPPERS = {
    "none": 8,
    "fixed threshold": 2,
    "tuned threshold": 1,
    "search": 1,
    "calibration": 1.5,
    "voting": 1.5,
    "imblearn": 1,
}


def _wrapped(rng, estimator, wrapper):
    if wrapper == "fixed threshold":
        thresholds = (0.25, 0.5, 0.75) if hasattr(estimator, "predict_proba") else (-0.3, 0.3)
        return model_selection.FixedThresholdClassifier(estimator, threshold=pick(rng, thresholds))
    if wrapper == "tuned threshold":
        return model_selection.TunedThresholdClassifierCV(estimator, cv=0.5, thresholds=8, random_state=0)
    if wrapper == "search":
        return model_selection.GridSearchCV(estimator, {}, cv=2, error_score="raise")
    if wrapper == "calibration":
        method = pick(rng, ("sigmoid", "isotonic"))
        return calibration.CalibratedClassifierCV(estimator, method=method, cv=2)
    if wrapper == "voting":
        voting = pick(rng, ("soft", "hard")) if hasattr(estimator, "predict_proba") else "hard"
        return ensemble.VotingClassifier([("own", estimator), ("tree", SCIKIT["tree"](0))], voting=voting)
    if wrapper == "imblearn":
        from imblearn.over_sampling import RandomOverSampler
        from imblearn.pipeline import make_pipeline

        inner = _wrapped(rng, estimator, pick(rng, ("none", "fixed threshold")))
        return make_pipeline(RandomOverSampler(random_state=0), inner)
    return estimator


def _preprocessing(rng, data, reads_nan):
    """The steps that the data needs before the estimator, and perhaps others."""
    steps = []
    numeric = data.training.drop(columns=TEXT, errors="ignore")
    if numeric.isna().any(axis=None) and (not reads_nan or rng.random() < 0.3):
        steps.append(impute.SimpleImputer(strategy=pick(rng, ("mean", "median", "constant"))))
    if rng.random() < 0.45:
        steps.append(preprocessing.MaxAbsScaler() if data.container == "sparse" else pick(rng, SCALERS)())
    if TEXT not in data.training and not (data.named and rng.random() < 0.25):
        return steps
    # With no text, a column of counts stands for categories.
    category = TEXT if TEXT in data.training else "a"
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    if rng.random() < 0.25:
        encoder = preprocessing.OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
        )
    others = [name for name in rng.permutation(numeric.columns).tolist() if name != category]
    on_others = pipeline.make_pipeline(*steps) if steps else "passthrough"
    return [compose.make_column_transformer((encoder, [category]), (on_others, others))]


def _reject_lightgbm_crash(name, data):
    if name == "lightgbm" and data.container == "polars" and (data.training.dtypes == np.float16).any():
        raise ValueError("LightGBM aborts the whole process on a Polars frame with float16")


def _fitted_estimator(rng, folder, name, containers=CONTAINERS, wrappers=WRAPPERS, cell_types=None):
    """The data, the fitted model, and a description of its parts."""
    wrapper = "none" if name in OUTLIER_DETECTORS else pick(rng, wrappers)
    labelings = NUMBERED_LABELS if name == "xgboost" else ANY_LABELS
    if wrapper in ("fixed threshold", "tuned threshold", "imblearn"):
        labelings = [labeling for labeling in labelings if labeling in BINARY_LABELS]
    data = draw_data(rng, folder, containers, labelings, cell_types)
    _reject_lightgbm_crash(name, data)
    estimator = ESTIMATORS[name](int(rng.integers(1000)))
    steps = _preprocessing(rng, data, name in READ_NAN)
    if steps and wrapper != "imblearn" and rng.random() < 0.5:
        model = _wrapped(rng, pipeline.make_pipeline(*steps, estimator), wrapper)
    else:
        model = _wrapped(rng, estimator, wrapper)
        model = pipeline.make_pipeline(*steps, model) if steps else model
    if name in OUTLIER_DETECTORS:
        model.fit(data.contained(data.training[data.training_labels == data.benign]))
    else:
        model.fit(data.contained(data.training), data.training_labels)
    return data, model, ", ".join([name, wrapper, *(type(step).__name__ for step in steps)])


def _flags_of(predict, data, name=""):
    def flags(rows):
        labels = np.ravel(predict(rows))
        if name in OUTLIER_DETECTORS:
            return labels == -1
        # Some libraries give back True as "True", or as 1.
        return (labels.astype(str) != str(data.benign)) & (labels != data.benign)

    return flags


def _as_object(names):
    def draw(rng, folder):
        name = pick(rng, names)
        data, model, description = _fitted_estimator(rng, folder, name)
        return Setup(description, data, model, _flags_of(model.predict, data, name))

    return draw


def native_categories(rng, folder):
    """A booster that takes a categorical column as it is."""
    name = pick(rng, (*BOOSTERS, "histogram"))
    containers, cells = ("pandas", "parquet"), ("categorical",)
    if name == "catboost":
        containers, cells = ("pandas", *FILES), TEXT_CELLS
    data = draw_data(rng, folder, containers, NUMBERED_LABELS, cells)
    settings = {"xgboost": {"enable_categorical": True}, "catboost": {"cat_features": [TEXT]}}.get(name, {})
    wrapper = pick(rng, {"none": 3, "search": 1, "calibration": 1})
    model = _wrapped(rng, ESTIMATORS[name](0, **settings), wrapper).fit(data.training, data.training_labels)
    return Setup(f"{name}, {wrapper}, native categories", data, model, _flags_of(model.predict, data))


def saved_file(rng, folder):
    """A skops file, or a booster's own file."""
    path = folder / "model.bin"
    name = pick(rng, (*BOOSTERS, *BOOSTERS, "logistic", "forest", "mlp", "histogram"))
    if name not in BOOSTERS:
        import skops.io

        data, model, description = _fitted_estimator(
            rng, folder, name, wrappers={"none": 3, "fixed threshold": 1, "calibration": 1}
        )
        skops.io.dump(model, path)
        return Setup(f"skops: {description}", data, path, _flags_of(model.predict, data))
    data = draw_data(rng, folder, CONTAINERS, NUMBERED_LABELS, NUMERIC_CELLS)
    _reject_lightgbm_crash(name, data)
    model = BOOSTERS[name](0).fit(data.contained(data.training), data.training_labels)
    if name == "xgboost":
        path = path.with_suffix(pick(rng, (".json", ".ubj")))
    (model.booster_ if name == "lightgbm" else model).save_model(str(path))
    return Setup(f"file: {name}", data, path, _flags_of(model.predict, data))


def _dense(rows):
    return rows.toarray() if sparse.issparse(rows) else np.asarray(rows)


def onnx_export(rng, folder):
    """An export, whose verdict is the label that onnxruntime gives."""
    import onnxruntime
    from skl2onnx import to_onnx

    name = pick(rng, [name for name in SCIKIT | OUTLIER_DETECTORS if name not in ("histogram", "neighbours")])
    has_text = rng.random() < 0.2
    data, model, description = _fitted_estimator(
        rng,
        folder,
        name,
        containers=("pandas", *FILES) if has_text else CONTAINERS,
        wrappers={"none": 5, "calibration": 1},
        cell_types=("text",) if has_text else NUMERIC_CELLS,
    )
    # A ColumnTransformer needs an input for each column.
    by_column = "ColumnTransformer" in description
    singles = dict.fromkeys(data.training.columns.difference([TEXT]), np.float32)
    example = data.training[:1].astype(singles) if by_column else np.zeros((1, len(singles)), np.float32)
    if has_text:
        example = example.astype({TEXT: object})
    graph = to_onnx(model, example, target_opset={"": 17, "ai.onnx.ml": 3})
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(graph.SerializeToString(), settings)

    def tensor(rows, column):
        if column == TEXT:
            return rows[column].fillna("").to_numpy(object)[:, None]
        return rows[column].to_numpy().astype(np.float32)[:, None]

    def predict(rows):
        if by_column:
            return session.run(
                None, {entry.name: tensor(rows, entry.name) for entry in session.get_inputs()}
            )[0]
        return session.run(None, {"X": _dense(rows).astype(np.float32)})[0]

    (path := folder / "model.onnx").write_bytes(graph.SerializeToString())
    return Setup(
        f"onnx: {description}", data, pick(rng, (graph, session, path)), _flags_of(predict, data, name)
    )


def _network_weights(rng, folder):
    """The data, and the layers of a small network as (weights, bias), with a column for each class or one."""
    data = draw_data(rng, folder, CONTAINERS, NUMBERED_LABELS, NUMERIC_CELLS)
    cells = np.nan_to_num(data.training.to_numpy(float))
    scaler = preprocessing.StandardScaler().fit(cells)
    mlp = SCIKIT["mlp"](0).fit(scaler.transform(cells), data.training_labels)
    first = mlp.coefs_[0] / scaler.scale_[:, None]
    last, bias = mlp.coefs_[1], mlp.intercepts_[1]
    if len(bias) == 1 and rng.random() < 0.5:
        last, bias = np.hstack([-last, last]) / 2, np.hstack([-bias, bias]) / 2
    return data, [(first, mlp.intercepts_[0] - scaler.mean_ @ first), (last, bias)]


def _network_flags(output, is_probability):
    """The usual verdict: the largest class, or else a probability above 0.5 or a logit above 0."""
    return (
        output.argmax(axis=1) != 0 if output.shape[1] > 1 else output[:, 0] > (0.5 if is_probability else 0)
    )


def torch_module(rng, folder):
    import torch
    from torch import nn

    data, layers = _network_weights(rng, folder)
    linears = [nn.Linear(*weights.shape) for weights, _ in layers]
    for linear, (weights, bias) in zip(linears, layers, strict=True):
        linear.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(bias)})
    is_probability = rng.random() < 0.5
    head = nn.Sigmoid() if linears[1].out_features == 1 else nn.Softmax(1)
    dtype = pick(rng, {torch.float32: 4, torch.float64: 1, torch.bfloat16: 1})
    module = nn.Sequential(
        linears[0], nn.ReLU(), nn.Dropout(), linears[1], head if is_probability else nn.Identity()
    )
    module.to(dtype).eval()

    def flags(rows):
        with torch.no_grad():
            output = module(torch.tensor(_dense(rows).astype(np.float64)).to(dtype))
        return _network_flags(output.double().numpy(), is_probability)

    return Setup(f"torch: {dtype}, {module[-1]}", data, module, flags)


def keras_model(rng, folder):
    import keras

    data, layers = _network_weights(rng, folder)
    (first, _), (last, _) = layers
    head = pick(rng, (None, "sigmoid" if last.shape[1] == 1 else "softmax"))
    hidden = keras.layers.Dense(first.shape[1], "relu")
    model = keras.Sequential([keras.Input(first.shape[:1]), hidden, keras.layers.Dense(last.shape[1], head)])
    model.set_weights([array for layer in layers for array in layer])

    def flags(rows):
        return _network_flags(model.predict_on_batch(_dense(rows).astype(np.float32)), head is not None)

    return Setup(f"keras: {head}", data, model, flags)


def redan_model(rng, folder):
    """One of Redan's own models, which the oracle too can only ask through its `predict`."""
    from redan.data import table_from
    from redan.training.fit import train

    data = draw_data(rng, folder, (*FRAMES, *FILES, "array", "sparse"), ("0/1",))
    kind = pick(rng, {"linear": 3, "svm": 2, "knn": 1, "lightgbm": 1, "xgboost": 1})
    model = train(table_from(data.contained(data.training), data.training_labels), kind, refit=False).model
    model.save(path := folder / "model.redan")
    return Setup(f"redan: {kind}", data, pick(rng, (model, path)), _flags_of(model.predict, data))


class HiddenThreshold:
    """An object of no known library, whose `predict` applies a threshold of its own."""

    def __init__(self, model, threshold):
        self._model, self._threshold = model, threshold
        self.classes_ = model.classes_

    def predict_proba(self, rows):
        return self._model.predict_proba(rows)

    def predict(self, rows):
        return self.classes_[(self.predict_proba(rows)[:, 1] >= self._threshold).astype(int)]


def plain_object(rng, folder):
    """An object or a function around a fitted model, which gets the rows in the container of the data."""
    name = pick(rng, ("logistic", "tree", "forest", "lightgbm", "xgboost"))
    data, model, description = _fitted_estimator(
        rng, folder, name, containers=("array", "sparse", *FRAMES), wrappers={"none": 1}
    )
    if len(model.classes_) == 2 and rng.random() < 0.6:
        hidden = HiddenThreshold(model, pick(rng, (0.25, 0.5, 0.75)))
        return Setup(f"object: {description}", data, hidden, _flags_of(hidden.predict, data))
    benign = list(model.classes_).index(data.benign)

    def function(rows):
        return 1 - model.predict_proba(rows)[:, benign]

    return Setup(f"function: {description}", data, function, lambda rows: function(rows) > 0.5)


# How each family of set-ups is drawn, and how often. The networks take seconds to trace.
FAMILIES = {
    "scikit-learn": (_as_object([*SCIKIT, *OUTLIER_DETECTORS]), 36),
    "boosters": (_as_object(list(BOOSTERS)), 22),
    "native categories": (native_categories, 5),
    "files": (saved_file, 10),
    "onnx": (onnx_export, 12),
    "plain": (plain_object, 7),
    "redan": (redan_model, 5),
    "torch": (torch_module, 2.5),
    "keras": (keras_model, 0.5),
}
