"""A model's parameters as its own library holds them, so that its owner can replay a flip.

Whatever is built here is checked against the library's scores before it is used.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from redan.core.arrays import Floats, Matrix, to_dense
from redan.faults.engines.base import Engine, Tensor
from redan.faults.engines.forms import kernel_engine
from redan.faults.engines.network import Network, Stage
from redan.faults.engines.sums import Cells, Sums
from redan.faults.engines.trees import Ensemble, Trees
from redan.models.detector import NotLowerable
from redan.models.forms import Dense, Forest, Form, Kernel, Layer, Linear
from redan.models.trees import Nodes, Tree


def library_of(source: Any) -> str:
    """The library that an adapter's `Detector.source` is from."""
    modules = (
        kind.__module__.removeprefix("redan.models.").partition(".")[0] for kind in type(source).__mro__
    )
    known = {"sklearn", "keras", "torch", "onnx", "lightgbm", "xgboost"}
    return "xgboost" if isinstance(source, tuple) else next((name for name in modules if name in known), "")


def own_engines(source: Any, form: Form, X: Matrix, column: str) -> Iterator[Engine]:
    """Engines on the library's arrays, of which one should be `form`. Raises NotLowerable if none can be."""
    if isinstance(form, Forest):
        yield from (Trees(replace(own, bias=form.bias), X, column) for own in _ensembles(source))
        return
    held = _arrays(source)
    if isinstance(form, Kernel):
        tensor, _, sign = _match(form.dual[:, None], held) or _unknown()
        yield kernel_engine(form, X, tensor, sign)
    elif (
        isinstance(form, Linear)
        and (found := _match(form.layer.weights, held))
        and found[0].values.size == form.width
    ):
        yield Sums(found[0], Cells.fastest(X), form.layer.bias, found[2], column)
    elif isinstance(form, Dense):
        yield Network(_stages(form.layers, held), X, column)


def _unknown() -> Any:
    raise NotLowerable("its library's arrays are not its lowered form's")


def _arrays(source: Any) -> dict[str, Floats]:
    pairs: Any = ()
    match library_of(source):
        case "sklearn" if hasattr(source, "coefs_"):
            pairs = ((f"coefs_[{k}]", part) for k, part in enumerate(source.coefs_))
        case "sklearn":
            pairs = (
                (name, getattr(source, name)) for name in ("coef_", "dual_coef_") if hasattr(source, name)
            )
        case "torch":
            named = {**dict(source.named_buffers()), **dict(source.named_parameters())}
            if type(source).__module__.startswith("redan."):
                named = dict(zip(source.names, source.tensors, strict=True))
            pairs = ((name, part.detach().cpu().double().numpy()) for name, part in named.items())
        case "keras":
            pairs = ((part.path, part.numpy()) for part in source.weights)
        case "onnx":
            from onnx.numpy_helper import to_array

            pairs = ((part.name, to_array(part)) for part in source.graph.initializer if len(part.dims) > 0)
    return {name: to_dense(part) for name, part in pairs if part.dtype.kind == "f" and part.ndim in (1, 2)}


def _match(weights: Floats, held: Mapping[str, Floats]) -> tuple[Tensor, bool, float] | None:
    """The held array that `weights` is, whether transposed, and with what sign."""
    for name, values in held.items():
        matrix = values.reshape(len(values), -1)
        for turned, sign in ((False, 1.0), (True, 1.0), (False, -1.0), (True, -1.0)):
            own = matrix.T if turned else matrix
            if own.shape == weights.shape and np.allclose(sign * own, weights, 1e-9, 1e-12) and own.any():
                return Tensor(name, values), turned, sign
    return None


def _stages(layers: tuple[Layer, ...], held: dict[str, Floats]) -> list[Stage]:
    """Group the layers around those that the library holds: scalers before them, normalisation after."""
    stages: list[Stage] = []
    before = None
    for layer in layers:
        if found := _match(layer.weights, {name: part for name, part in held.items() if part.ndim == 2}):
            tensor, turned, sign = found
            del held[tensor.name]
            after = layer if sign > 0 else replace(layer, weights=-np.eye(len(layer.bias)))
            stages.append(Stage(tensor, turned, after, sign > 0, before))
            before = None
        elif (
            before is None and stages and stages[-1].after.activation == "identity" and _apart(layer.weights)
        ):
            last = stages[-1]
            weights = layer.weights if last.plain else last.after.weights @ layer.weights
            after = Layer(weights, last.after.bias @ layer.weights + layer.bias, layer.activation, layer.leak)
            stages[-1] = replace(last, after=after, plain=_identity(weights))
        elif before is None and layer.activation == "identity":
            before = layer
        else:
            _unknown()
    return stages if stages and before is None else _unknown()


def _apart(weights: Floats) -> bool:
    return bool((np.count_nonzero(weights, axis=1) <= 1).all())


def _identity(weights: Floats) -> bool:
    return weights.shape[0] == weights.shape[1] and np.array_equal(weights, np.eye(len(weights)))


def _ensembles(source: Any) -> Iterator[Ensemble]:
    match library_of(source):
        case "xgboost":
            document, count, absent = source
            nodes = replace(document.nodes, threshold=document.conditions)
            end = [*nodes.roots, len(nodes.left)][count]
            kept = {name: part[: count if name == "roots" else end] for name, part in vars(nodes).items()}
            yield from _signed(Ensemble(Nodes(**kept), strict=True, single=True, zeros_missing=absent))
        case "lightgbm":
            written = " ".join(tree.get("threshold", "") for tree in source.trees)
            threshold = source.nodes.threshold.copy()
            threshold[source.nodes.left >= 0] = np.array(written.split(), np.float64)
            parts = len(source.trees) if "average_output" in source.header else 1
            nodes, absent = replace(source.nodes, threshold=threshold), bool(source.zero_as_missing.any())
            yield from _signed(Ensemble(nodes, parts=parts, zeros_missing=absent, leaves_apart=True))
        case "sklearn":
            yield from _scikit_ensembles(source)


def _signed(ensemble: Ensemble) -> list[Ensemble]:
    """The margin is turned round where the first class is the malicious one."""
    return [ensemble, replace(ensemble, gain=-ensemble.gain)]


def _scikit_ensembles(model: Any) -> list[Ensemble]:
    from redan.models.scikit import _compat, ensembles, kinds

    def nodes(members: Any, output: int) -> Nodes:
        return Nodes.of(
            Tree(
                t.feature,
                t.threshold,
                t.missing_go_to_left,
                t.children_left,
                t.children_right,
                t.value[:, 0, output],
            )
            for t in (member.tree_ for member in members)
        )

    name = type(model).__name__
    if name == "HistGradientBoostingClassifier":
        return _signed(
            Ensemble(
                Nodes.of(ensembles.histogram_tree(stage[0].nodes) for stage in _compat.tree_predictors(model))
            )
        )
    if name == "GradientBoostingClassifier":
        return _signed(Ensemble(nodes(model.estimators_[:, 0], 0), gain=model.learning_rate, single=True))
    if name in kinds.TREES | kinds.FORESTS and len(model.classes_) == 2:
        members = getattr(model, "estimators_", [model])
        return [Ensemble(nodes(members, output), parts=len(members), single=True) for output in (1, 0)]
    return []
