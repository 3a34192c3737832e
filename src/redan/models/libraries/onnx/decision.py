"""Tracing an ONNX graph's label output back to the comparison that decides it.

A proof is about scores, and the deployed model's verdict is its label. So Redan proves something of a graph
with a label only where the graph itself shows that the label is one of:

- the class with the largest value in some tensor (ArgMax, or a classifier of ai.onnx.ml), or
- the side of a constant on which a tensor lies (Greater, Less, Sign, Binarizer and the like).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from redan.core.errors import InputError
from redan.models.containers import Cells
from redan.models.libraries.onnx.session import run_node
from redan.models.libraries.onnx.survey import STANDARD_DOMAINS, Attributes, attributes, class_labels
from redan.models.trees import just_below

# Operators that change a tensor's shape or container, and no value in it.
_RESHAPES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "ZipMap"}
# Operators that map each cell on its own, once their other inputs are constant.
_ELEMENTWISE = {"Cast", "Not", "Neg", "Add", "Sub", "Mul", "Where", "LabelEncoder", "CategoryMapper"}
# Operators that look each cell up in a constant list of classes, which is their first input.
_LOOKUPS = {"Gather", "ArrayFeatureExtractor"}
# For each comparison of x with a constant c: whether it holds above c, and whether c itself counts as above.
_COMPARISONS = {
    "Greater": (True, False),
    "GreaterOrEqual": (True, True),
    "Less": (False, True),
    "LessOrEqual": (False, False),
}


@dataclass(frozen=True)
class Decision:
    """How the label follows from one tensor of the graph."""

    tensor: str
    # The label is `labels[tensor > cut]`. With no cut it is `labels[argmax(tensor)]`.
    cut: float | None
    labels: tuple[object, ...]


def find_decision(
    model: ModelProto, label_output: str, count_columns: Callable[[str], int]
) -> Decision | None:
    """The decision behind the label, or None if it is of no kind that Redan knows.

    `count_columns` gives the width of a tensor, by its name.
    """
    graph = _GraphIndex(model)
    # The nodes between the decision and the label, each with the input that carries the decision.
    tail: list[tuple[NodeProto, str]] = []
    tensor = label_output
    # Each node is taken once, so that a damaged graph with a cycle ends the walk.
    while (node := graph.producers.pop(tensor, None)) is not None:
        if node.op_type in _RESHAPES:
            tensor = node.input[0]
            continue
        varying = [name for name in node.input if name not in graph.constants]
        if len(varying) != 1:
            return None
        if node.op_type in _ELEMENTWISE or (node.op_type in _LOOKUPS and varying[0] == node.input[1]):
            tensor = varying[0]
            tail.insert(0, (node, tensor))
            continue
        return graph.decision(node, tensor, tail, count_columns)
    return None


def rescaled_source(model: ModelProto, tensor: str) -> tuple[str, list[str]]:
    """The tensor that this one only rescales, in the same order, and the operators that do so."""
    producers = _GraphIndex(model).producers
    operators = []
    while (node := producers.pop(tensor, None)) is not None:
        settings = attributes(node)
        is_float_cast = node.op_type == "Cast" and settings["to"] in (TensorProto.FLOAT, TensorProto.DOUBLE)
        is_softmax = node.op_type in ("Softmax", "LogSoftmax") and settings.get("axis", -1) in (1, -1)
        is_l1_norm = node.op_type == "Normalizer" and settings.get("norm") == "L1"
        if node.op_type == "Div" and _is_sum_of_sizes(producers, node.input[1], node.input[0]):
            # Graphs in float64 spell out the Normalizer, which takes float32 only.
            is_l1_norm = True
        if is_softmax or is_l1_norm or node.op_type == "Sigmoid":
            operators.append(node.op_type)
        elif not is_float_cast and node.op_type not in _RESHAPES:
            break
        tensor = node.input[0]
    return tensor, operators


def _is_sum_of_sizes(producers: dict[str, NodeProto], total: str, tensor: str) -> bool:
    """Whether `total` is ReduceSum(Abs(tensor))."""
    for operator in ("ReduceSum", "Abs"):
        node = producers.get(total)
        if node is None or node.op_type != operator:
            return False
        total = node.input[0]
    return total == tensor


class _GraphIndex:
    """A graph's nodes by their outputs, and its constants by their names."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers: dict[str, NodeProto] = {}
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t
            elif node.domain in STANDARD_DOMAINS:
                self.producers |= dict.fromkeys(node.output, node)

    def decision(
        self,
        node: NodeProto,
        output: str,
        tail: list[tuple[NodeProto, str]],
        count_columns: Callable[[str], int],
    ) -> Decision | None:
        """The decision, if `node` makes one in its `output`, with its outcomes passed through `tail`."""
        settings = attributes(node)
        tensor = node.input[0]
        cut = None
        outcomes: Cells
        if node.op_type == "ArgMax" and settings.get("axis", 0) in (1, -1):
            outcomes = np.arange(count_columns(tensor))
        elif node.op_type in ("LinearClassifier", "TreeEnsembleClassifier") and output == node.output[0]:
            if not _label_is_largest_score(node.op_type, settings):
                return None
            tensor = node.output[1]
            outcomes = np.array(class_labels(node))
        elif node.op_type == "Sign":
            cut = float(just_below(0.0))
            outcomes = np.array([-1, 1], np.float32)
        elif node.op_type == "Binarizer":
            cut = settings.get("threshold", 0.0)
            outcomes = np.array([0, 1], np.float32)
        elif node.op_type in _COMPARISONS:
            holds_above, tie_is_above = _COMPARISONS[node.op_type]
            tensor, constant = node.input
            if tensor in self.constants:
                # c < x is x > c.
                tensor, constant = constant, tensor
                holds_above, tie_is_above = not holds_above, not tie_is_above
            limit = numpy_helper.to_array(self.constants[constant])
            if limit.size != 1 or limit.dtype.kind != "f":
                return None
            cut = float(just_below(limit.item())) if tie_is_above else limit.item()
            outcomes = np.array([not holds_above, holds_above])
        else:
            return None
        labels = self._labels(outcomes, tail)
        return None if labels is None else Decision(tensor, cut, labels)

    def _labels(self, outcomes: Cells, tail: list[tuple[NodeProto, str]]) -> tuple[object, ...] | None:
        """The label that the nodes of `tail` make of each outcome."""
        values = outcomes.astype(object) if outcomes.dtype.kind == "U" else outcomes
        for node, carrier in tail:
            inputs = [
                values if name == carrier else numpy_helper.to_array(self.constants[name])
                for name in node.input
            ]
            try:
                values = np.ravel(run_node(self.model, node, inputs)[0])
            except InputError:
                return None
            if len(values) != len(outcomes):
                return None
        return tuple(values.astype(int).tolist() if values.dtype == bool else values.tolist())


def _label_is_largest_score(operator: str, settings: Attributes) -> bool:
    """Whether onnxruntime labels a row with the class that this classifier scores highest.

    Two-class trees are the exception. It compares their raw sum with 0.5 if no leaf is negative, and
    otherwise with 0, whatever transform then makes the scores.
    """
    classes = settings.get("classlabels_strings") or settings.get("classlabels_int64s") or ()
    if operator == "LinearClassifier" or len(classes) != 2:
        return True
    one_sum = len(set(settings["class_ids"])) == 1
    no_negative_leaf = np.min(settings["class_weights"]) >= 0
    return one_sum and not (no_negative_leaf and settings.get("post_transform", "NONE") != "NONE")
