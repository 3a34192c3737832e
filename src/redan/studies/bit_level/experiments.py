"""The bit-level paper's experiments: progressive bit search, inverted low bits, and spare capacity.

Each runs on two splits of Drebin-215: a random one, and one that first removes duplicate rows.
The paper is "On the Effect of Bit-Level Parameter Perturbations".
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NotRequired

import numpy as np
from typing_extensions import TypedDict

from redan.core.arrays import Ints
from redan.core.errors import InputError
from redan.data import Table
from redan.faults.bitflip import threads
from redan.faults.experiment import BitflipExperiment
from redan.faults.injection import FaultInjector
from redan.faults.record import (
    BitSearchRecord,
    FlipPath,
    FlipRecord,
    HeldOutFlips,
    MatrixSensitivity,
    SpareBits,
)
from redan.faults.sensitivity import sensitivity
from redan.faults.settings import BitflipSettings
from redan.faults.target import fault_target
from redan.models.forms import Kernel
from redan.models.saved import Model
from redan.studies.android import data_set_files, read_apps, unambiguous_rows
from redan.studies.harness import StudyResult, StudySettings, common_fields, read_paper
from redan.training.fit import fit
from redan.training.kinds import kind_named
from redan.training.splits import labels_of, row_groups

PAPER = read_paper("redan.studies.bit_level")
# Each kind of `redan train`, and what the paper calls it.
MODELS = {
    "hmm": "HMM",
    "svm": "linear SVM",
    "nystrom": "explicit RBF SVM",
    "rbf": "true RBF SVM",
    "mlp": "MLP",
    "lstm": "LSTM",
}
SVMS = ("svm", "nystrom", "rbf")
SPLITS = {"random": "random split", "distinct": "duplicates removed"}
_MIN_PER_CLASS = 100


class BitLevelSize(TypedDict):
    # The most rows, or None for all.
    rows: int | None
    # The flips to search for. The MLP outlasts the other models, so it gets more.
    flips: int
    mlp_flips: int
    beam: int
    # The random overwrites that measure capacity.
    draws: int
    # The LSTM is slow to evaluate, so it is judged on this many held-out rows.
    lstm_rows: int
    # Training settings that replace a kind's defaults.
    settings: dict[str, dict[str, int]]


FULL = BitLevelSize(rows=None, flips=25, mlp_flips=60, beam=4, draws=10, lstm_rows=400, settings={})
_BRIEF = {"hmm": {"iterations": 5}, "lstm": {"updates": 10, "hidden": 8}, "mlp": {"max_iter": 20}}
QUICK = BitLevelSize(rows=600, flips=5, mlp_flips=5, beam=2, draws=1, lstm_rows=40, settings=_BRIEF)


class ModelResult(BitSearchRecord):
    rows: int
    held_out: HeldOutFlips | None
    # The accuracy with 1 to 31 low bits of every weight inverted.
    sweep: list[float]
    capacity: SpareBits
    # Only the MLP has the first, only the HMM the second, and only SVMs the third: the hits on each feature.
    by_tensor: NotRequired[dict[str, FlipPath]]
    sensitivity: NotRequired[list[MatrixSensitivity]]
    features: NotRequired[dict[str, int]]


class SplitResult(TypedDict):
    train: int
    test: int
    # The share of the held-out rows that equal a training row.
    leaked: float
    models: dict[str, ModelResult]


class BitLevelResult(StudyResult):
    size: BitLevelSize
    splits: dict[str, SplitResult]


def run(settings: StudySettings, size: BitLevelSize | None = None) -> BitLevelResult:
    """Train and examine, on both splits, each model whose library is installed."""
    size = size or (QUICK if settings.quick else FULL)
    table = _read_drebin215(settings.data_folder())
    groups = row_groups(table.X)
    notes = []
    if settings.quick:
        notes.append("This is a quick run of barely trained models. Its figures say nothing of the paper.")
    kinds = []
    for kind, name in MODELS.items():
        try:
            kind_named(kind)
            kinds.append(kind)
        except InputError as error:
            notes.append(f"The {name} is left out. {error}")
    splits: dict[str, SplitResult] = {}
    for split in SPLITS:
        train, test = _split_rows(table, split, size["rows"], settings.seed)
        models: dict[str, ModelResult] = {}
        for kind in kinds:
            done = len(splits) * len(kinds) + len(models)
            settings.progress("Running the experiments", done, len(SPLITS) * len(kinds))
            models[kind] = _examine(kind, table.take(train), table.take(test), size, settings)
        leaked = float(np.isin(groups[test], groups[train]).mean())
        splits[split] = SplitResult(train=len(train), test=len(test), leaked=leaked, models=models)
    return {**common_fields(PAPER, [settings.seed], notes), "size": size, "splits": splits}


def _read_drebin215(folder: Path) -> Table:
    files = dict(data_set_files(folder)).get("Drebin-215")
    if files is None:
        raise InputError(f"{folder} has no Drebin-215. Put drebin215 in the name of its file or folder.")
    return read_apps(files[0], _MIN_PER_CLASS)


def _split_rows(table: Table, split: str, max_rows: int | None, seed: int) -> tuple[Ints, Ints]:
    """The training rows, and the held-out fifth of each class."""
    rng = np.random.default_rng(seed)
    y = labels_of(table)
    rows = rng.permutation(unambiguous_rows(table) if split == "distinct" else np.arange(len(y)))[:max_rows]
    test = rng.permutation(np.concatenate([rows[y[rows] == label][::5] for label in (0, 1)]))
    return np.setdiff1d(rows, test), test


def _examine(
    kind: str, train: Table, test: Table, size: BitLevelSize, settings: StudySettings
) -> ModelResult:
    """Train one of the paper's models, and measure all that the paper measures on it."""
    seed = settings.seed
    model = fit(train, kind, size["settings"].get(kind), seed=seed)
    if kind == "lstm":
        test = test.take(np.arange(min(len(test), size["lstm_rows"])))
    target = fault_target(model.detector(), test.X, labels_of(test), test.names, model.threshold)
    stepwise = BitflipSettings(flips=size["mlp_flips"] if kind == "mlp" else size["flips"], seed=seed)
    with_beam = replace(stepwise, beam=1 if kind == "lstm" else size["beam"])
    with threads(settings.jobs) as parallel_map:
        experiment = BitflipExperiment(target, stepwise, parallel_map)
        injector = FaultInjector(target, target.stored("float32"), seed, parallel_map)
        found: ModelResult = {
            **BitflipExperiment(target, with_beam, parallel_map).main(),
            "rows": len(test),
            "held_out": experiment.held_out(),
            "sweep": injector.sweep(["emissions"]) if kind == "hmm" else injector.sweep(),
            "capacity": injector.capacity(size["draws"]),
        }
        if kind == "mlp":
            found["by_tensor"] = experiment.by_tensor()
        if kind == "hmm":
            found["sensitivity"] = sensitivity(target, found["flips"], seed)
    if kind in SVMS:
        found["features"] = dict(Counter(_features_hit(model, found["flips"], test.names)).most_common())
    return found


def _features_hit(model: Model, flips: list[FlipRecord], names: tuple[str, ...]) -> Iterator[str]:
    """The feature of each flipped weight. In a kernel machine, all those of the stored row that it weighs."""
    form = model.lowered.form
    for flip in flips:
        if isinstance(form, Kernel):
            yield from (names[column] for column in form.likeness.pull[:, [flip["point"]]].nonzero()[0])
        elif flip["feature"] is not None:
            yield flip["feature"]
