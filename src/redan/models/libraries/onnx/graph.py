"""An ONNX graph opened for scoring: its sessions, the meaning of its outputs, and its `Detector`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from onnx import ModelProto, numpy_helper
from onnxruntime import InferenceSession

from redan.core.arrays import Bools, Floats, Matrix
from redan.core.errors import InputError
from redan.models.classes import malicious_classes
from redan.models.containers import Batch, Cells
from redan.models.detector import Detector, NotLowerable, Options, PublicInterface
from redan.models.forms import Lowered
from redan.models.graphs.interpretation import Interpretation, outputs
from redan.models.graphs.symbolic import graph_parameters
from redan.models.libraries.onnx import files, survey
from redan.models.libraries.onnx.decision import Decision, find_decision, rescaled_source
from redan.models.libraries.onnx.lowering import trace
from redan.models.libraries.onnx.session import GraphInput, SessionRunner, score_and_label_outputs, start
from redan.models.public_rows import as_dense, as_matrix
from redan.models.training_rows import TrainingRows
from redan.models.verdicts import probes

NAME = "ONNX model"
_CPU_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}


@dataclass(frozen=True, kw_only=True)
class OnnxGraph:
    """A graph, the sessions that run it, and what is known of its outputs."""

    # None for a session that does not say what it was made from.
    model: ModelProto | None
    runner: SessionRunner
    # The user's session, or one of the user's graph. The runner's may give out further tensors.
    public_session: InferenceSession
    score_output: str | None
    label_output: str | None
    # How the label is decided, where that could be traced.
    decision: Decision | None = None
    # The classes that the graph lists for its scores.
    class_labels: list[object]
    options: Options

    @classmethod
    def of(cls, given: object, options: Options) -> "OnnxGraph":
        """Open a ModelProto, which is left as it is, or an InferenceSession."""
        model: ModelProto | None
        if isinstance(given, ModelProto):
            model = files.self_contained_copy(given)
            labels = survey.graph_labels(model.graph)
            survey.remove_zipmaps(model.graph)
            session = start(model)
        elif isinstance(given, InferenceSession):
            session = given
            model = files.model_of(session)
            labels = [] if model is None else survey.graph_labels(model.graph)
        else:
            raise InputError(
                f"A {type(given).__name__} is no ONNX model. Pass a ModelProto or an InferenceSession."
            )
        score_output, label_output = score_and_label_outputs(session)
        graph = cls(
            model=model,
            runner=SessionRunner(session, options.data),
            public_session=session,
            score_output=score_output,
            label_output=label_output,
            class_labels=labels,
            options=options,
        )
        if model is None or label_output is None:
            return graph
        return replace(graph, decision=find_decision(model, label_output, graph.count_columns))

    @property
    def on_cpu(self) -> bool:
        return set(self.public_session.get_providers()) <= _CPU_PROVIDERS

    def count_columns(self, tensor: str) -> int:
        """The number of values that a tensor of the graph holds for each row."""
        run = self.with_output(tensor).scores(tensor)
        return outputs(run, probes(self.runner.width), NAME).shape[1]

    def with_output(self, tensor: str) -> "OnnxGraph":
        """This graph, with `tensor` among its outputs."""
        if self.model is None or tensor in (entry.name for entry in self.runner.session.get_outputs()):
            return self
        session = start(survey.with_output(self.model, tensor))
        return replace(self, runner=SessionRunner(session, self.options.data))

    def scores(self, output: str) -> Callable[[Floats], Floats]:
        """A function from Redan's rows to this output."""
        return partial(self.runner.answers, [output], np.asarray)

    def public_call(self, output: str) -> Callable[[Batch], Cells]:
        """A function from the owner's rows to this output of the owner's session."""
        return partial(_public_output, self.public_session, self.runner.inputs, output)

    def rescales(self, output: str) -> bool:
        """Whether `output` orders rows, or classes, as the tensor behind the decision does."""
        if self.model is None or self.decision is None:
            return False
        return rescaled_source(self.model, output)[0] == rescaled_source(self.model, self.decision.tensor)[0]

    def interpretation(self, output: str) -> Interpretation:
        """What the columns of `output` mean."""
        labels = self.class_labels or self.runner.dictionary_keys(output)
        malicious = None
        if self.decision is not None and self.rescales(output):
            labels = list(self.decision.labels)
            malicious = self.malicious(self.decision)
        inferred = Interpretation.of(
            self.scores(output),
            self.runner.width,
            NAME,
            self.options,
            ends_in_sum=self.model is not None and survey.ends_in_sum(self.model.graph, output),
            labels=labels,
            malicious=malicious,
        )
        has_softmax = self.model is None or survey.has_softmax(self.model.graph)
        if inferred.compares_many and not has_softmax:
            # Its probabilities are votes. The difference of two is a sum over trees, and their ratio is not.
            return replace(inferred, kind="values")
        if (
            inferred.kind == "mirrored"
            and self.decision is None
            and self._contradicts_label(output, inferred)
        ):
            # onnxruntime gives a kernel SVM's two decision values in the opposite order to its classes.
            return replace(inferred, malicious=inferred.malicious[::-1], labels=inferred.labels[::-1])
        return inferred

    def _contradicts_label(self, output: str, interpretation: Interpretation) -> bool:
        """Whether, for most made-up rows, the label is not the class with the largest score."""
        if self.label_output is None:
            return False
        scores, labels = self.runner.outputs([output, self.label_output], probes(self.runner.width))
        largest = np.array(interpretation.labels, str)[scores.argmax(axis=1)]
        return bool(np.mean(largest != labels[:, 0].astype(str)) > 0.5)

    def malicious(self, decision: Decision) -> Bools:
        """Which of a decision's labels are malicious."""
        if decision.cut is None or set(decision.labels) != {-1, 1}:
            return malicious_classes(decision.labels, self.options)
        # scikit-learn's classifiers list their classes. One score against a cut is an outlier detector.
        if self.model is not None and self.model.producer_name == "skl2onnx":
            return np.array(decision.labels) == -1
        if not {"-1", "1"} & {*self.options.malicious, *self.options.benign}:
            raise InputError(
                f"The {NAME} gives the labels -1 and 1, as outlier detectors and some classifiers do. "
                "Name the one that it gives to malicious rows with --malicious."
            )
        return malicious_classes(decision.labels, self.options)

    def detector(
        self,
        output: str,
        interpretation: Interpretation,
        *,
        score: Callable[[Matrix], Floats],
        threshold: float | None,
        public: PublicInterface,
        obstacle: str | None = None,
    ) -> Detector:
        """The detector whose score is `output`. `obstacle` is a reason not to lower it."""
        model = self.model
        runner = self.runner

        @cache
        def lower() -> Lowered:
            if model is None:
                raise NotLowerable("its session does not hold the graph; pass the .onnx file instead")
            if not self.on_cpu:
                raise NotLowerable("its session runs on an accelerator; pass the .onnx file instead")
            lowered = interpretation.lower(trace(model, runner.inputs, output))
            if obstacle is not None:
                raise NotLowerable(obstacle)
            return lowered

        metadata = runner.session.get_modelmeta().custom_metadata_map
        names = runner.names or _listed_names(metadata, runner.width)
        columns = tuple(entry.column_name for entry in runner.inputs) if runner.names else names
        return Detector(
            "ONNX" if model is None else survey.describe(model.graph),
            score=score,
            lower=lower,
            threshold=threshold,
            probability=interpretation.probability,
            names=names,
            width=runner.width,
            notes=interpretation.notes,
            parameters=None if model is None else graph_parameters(lower, partial(_initializers, model)),
            public=replace(public, columns=columns),
            training_rows=TrainingRows.from_metadata(metadata),
        )


def _initializers(model: ModelProto) -> dict[str, Floats]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def _public_output(
    session: InferenceSession, inputs: Sequence[GraphInput], output: str, rows: Batch
) -> Cells:
    """One output of the session, for rows in the owner's own container.

    It checks `SessionRunner`, and so builds the inputs again in its own way.
    """
    count = rows.shape[0]
    if any(entry.is_text for entry in inputs):
        tensors = [_frame_column(rows, entry) for entry in inputs]
    else:
        cells = np.asarray(as_dense(as_matrix(rows, {})))
        tensors = [cells[:, entry.columns] for entry in inputs]
    step = inputs[0].batch or count
    answers = []
    for first in range(0, count, step):
        # A graph with a fixed batch size gets the first rows again, to fill its last batch.
        taken = np.arange(first, first + step) % count
        with np.errstate(over="ignore"):
            feed = {
                entry.name: tensor[taken].astype(entry.dtype).reshape(entry.shape)
                for entry, tensor in zip(inputs, tensors, strict=True)
            }
        (answer,) = session.run([output], feed)
        if isinstance(answer, list):
            answer = [list(probabilities.values()) for probabilities in answer]
        answers.append(np.reshape(answer, (step, -1)))
    return np.concatenate(answers)[:count]


def _frame_column(frame: Batch, entry: GraphInput) -> Cells:
    column = frame[entry.column_name]
    if entry.is_text:
        return np.array([cell if isinstance(cell, str) else "" for cell in column], object)
    return np.asarray(column.to_numpy(), np.float64)


def _listed_names(metadata: dict[str, str], width: int) -> tuple[str, ...] | None:
    """The columns as Redan's own exports list them in the metadata."""
    try:
        names = json.loads(metadata.get("feature_names", ""))
    except (ValueError, RecursionError):
        return None
    are_texts = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if are_texts and len(set(names)) == len(names) == width else None
