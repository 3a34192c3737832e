"""The detector of an ONNX graph that has a label output, which is its verdict.

The score is the tensor from which the graph decides its label. Each batch is also asked for the label
itself, which settles ties, and any rule that Redan could not trace. Only a traced rule allows proofs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import expit

from redan.core.arrays import Bools, Floats, Matrix
from redan.core.errors import InputError, listing
from redan.models.classes import follows_predict, malicious_classes, match_verdicts
from redan.models.containers import Batch, Cells
from redan.models.detector import Detector, PublicInterface
from redan.models.graphs.interpretation import Interpretation, outputs
from redan.models.libraries.onnx.decision import Decision, rescaled_source
from redan.models.libraries.onnx.graph import NAME, OnnxGraph
from redan.models.trees import just_below
from redan.models.verdicts import follow_verdicts

_BINARY = (0, 1)
# A graph with no scores is scored 1 where its label is malicious, and otherwise 0.
_VERDICT_AS_SCORE = Interpretation(
    kind="probabilities", columns=1, labels=_BINARY, malicious=np.array([False, True]), by_largest_class=False
)


def detector_by_label(graph: OnnxGraph, label_output: str) -> Detector:
    """The detector that flags a row if and only if the graph gives it a malicious label."""
    if graph.decision is not None and graph.on_cpu and follows_predict(graph.options):
        output, cut = _deciding_output(graph, graph.decision)
        graph = graph.with_output(output)
        obstacle = None
    else:
        output = graph.score_output or label_output
        cut = None
        obstacle = "its label does not follow from its scores in a way that Redan knows"
    interpretation = _VERDICT_AS_SCORE if output == label_output else graph.interpretation(output)
    threshold = _own_threshold(interpretation, cut)
    # A traced label differs from its score only at a tie, and the lowered form allows for no larger change.
    corrected = match_verdicts if obstacle is None else follow_verdicts
    flagged_by = _label_reader(graph, interpretation)

    def with_verdicts(scores: Cells, labels: Cells) -> Cells:
        flagged = flagged_by(labels)
        return np.column_stack([flagged if output == label_output else scores, flagged])

    def score(X: Matrix) -> Floats:
        if not X.shape[0]:
            return np.empty(0)
        answer = outputs(partial(graph.runner.answers, [output, label_output], with_verdicts), X, NAME)
        if np.isnan(answer).all():
            return answer[:, 0]
        return corrected(interpretation.score(answer[:, :-1]), answer[:, -1] == 1, threshold)

    def public_verdicts(rows: Batch) -> Bools:
        return flagged_by(graph.public_call(label_output)(rows))

    public = PublicInterface(verdicts=public_verdicts, scores=None)
    if output == label_output:
        public = replace(public, scores=lambda rows: public_verdicts(rows).astype(np.float64))
    elif output == graph.score_output:
        public = replace(public, scores=interpretation.public(graph.public_call(output)).scores)
    return graph.detector(
        output, interpretation, score=score, threshold=threshold, public=public, obstacle=obstacle
    )


def _deciding_output(graph: OnnxGraph, decision: Decision) -> tuple[str, float | None]:
    """The tensor to use as the score, and the decision's cut on its scale.

    The graph's own score output is preferred, since users know its scale.
    """
    score_output = graph.score_output
    if graph.model is not None and score_output is not None and graph.rescales(score_output):
        before_scores = rescaled_source(graph.model, score_output)[1]
        before_decision = rescaled_source(graph.model, decision.tensor)[1]
        if decision.cut is None or before_scores == before_decision:
            return score_output, decision.cut
        if before_scores == ["Sigmoid", *before_decision]:
            return score_output, float(expit(decision.cut))
    return decision.tensor, decision.cut


def _own_threshold(interpretation: Interpretation, cut: float | None) -> float:
    """The threshold on the score, given the cut on the output above which the label is the second."""
    if interpretation.threshold is not None:
        return interpretation.threshold
    if cut is None:
        cut = 0.5 if interpretation.probability else 0.0
    if interpretation.malicious[1]:
        return cut
    # The score is the output mirrored, and the cut itself is flagged.
    return float(just_below(1 - cut if interpretation.probability else -cut))


def _label_reader(graph: OnnxGraph, interpretation: Interpretation) -> Callable[[Cells], Bools]:
    """A function from the label output to whether each row is flagged."""
    decision = graph.decision
    if decision is not None:
        labels = decision.labels
        malicious = graph.malicious(decision)
    elif graph.score_output is not None:
        labels = interpretation.labels
        malicious = interpretation.malicious
    else:
        labels = tuple(graph.class_labels) or _BINARY
        malicious = malicious_classes(labels, graph.options)
    known = np.array(labels)
    # `Sign` also gives 0, which flags nothing, and its cast of NaN is any number.
    is_sign = decision is not None and set(labels) == {-1, 1}

    def flagged_by(output: Cells) -> Bools:
        given = output[:, 0].astype(str) if output.dtype == object else output[:, 0]
        if output.shape[1] != 1 or not (is_sign or np.isin(given, known).all()):
            raise InputError(
                f"The label output of the {NAME} holds {listing(np.unique(output))}, where its classes seem "
                f"to be {listing(labels)}. Give --threshold to go by its scores, higher for malicious rows."
            )
        return np.isin(given, known[malicious])

    return flagged_by
