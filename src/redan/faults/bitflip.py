"""`redan bitflip`: the bit search and untargeted faults on one model, gathered into a result."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from redan.core import container
from redan.core.arrays import take_columns
from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.data import Table, digest
from redan.faults import view
from redan.faults.engines.hmm import HmmEngine
from redan.faults.engines.lstm import LstmEngine
from redan.faults.experiment import BitflipExperiment
from redan.faults.injection import FaultInjector
from redan.faults.record import BitflipData, BitflipRecord, FlipRecord
from redan.faults.search import ParallelMap
from redan.faults.sensitivity import sensitivity
from redan.faults.settings import BitflipSettings
from redan.faults.target import FaultTarget, fault_target
from redan.models.detector import Options
from redan.models.forms import Lstm
from redan.models.inputs import AlignedModel, open_inputs
from redan.models.saved import Model
from redan.report.commands import flags
from redan.report.displayable import Displayable
from redan.report.document import Document
from redan.report.folder import FORMAT, save
from redan.report.records import RunInputs
from redan.training.splits import labels_of

# Random trials at each bit error rate, and draws at each number of overwritten bits.
TRIALS, DRAWS = 30, 10
# An LSTM takes a step for each column of each row, so by default it gets a sample, and no random faults.
LSTM_ROWS = 1_000


@dataclass(frozen=True, eq=False, repr=False)
class Bitflips(Displayable):
    """What `redan.bitflip` returns. `record` is what result.json holds."""

    record: BitflipRecord

    @property
    def baseline(self) -> float:
        return self.record["baseline"]

    @property
    def flips(self) -> list[FlipRecord]:
        return self.record["flips"]

    def document(self) -> Document:
        return view.document(self.record)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write result.json and report.html, or leave the folder as it was."""
        save(folder, self.record, self.document())


@contextmanager
def threads(jobs: int) -> Iterator[ParallelMap]:
    with ThreadPoolExecutor(jobs) as pool:
        yield pool.map if jobs > 1 else map


def bitflip_table(
    model: object,
    table: Table,
    settings: BitflipSettings,
    options: Options,
    inputs: RunInputs,
    progress: Progress,
) -> Bitflips:
    """Find the bits of `model` whose flips do the most damage on the rows of `table`."""
    _require_both_classes(table)
    aligned = open_inputs(model, table, options)
    detector = aligned.unaligned
    if detector.stateful or detector.session is not None:
        raise InputError(
            "The model has no one verdict on a row, so flips cannot be compared. Give a fixed model."
        )
    if settings.limit is None and detector.native and isinstance(detector.lower().form, Lstm):
        settings = replace(settings, limit=LSTM_ROWS)
    target, data = _sampled_target(aligned, settings)
    exhaustive = not isinstance(target.engine, LstmEngine)
    with threads(options.jobs) as parallel_map:
        experiment = BitflipExperiment(target, settings, parallel_map, progress)
        main = experiment.main()
        record: BitflipRecord = {
            "format": FORMAT,
            "kind": "bitflip",
            "storage": settings.storage,
            "aim": settings.aim,
            "sign_bit": settings.sign_bit,
            "beam": settings.beam,
            "seed": settings.seed,
            "options": flags(**settings.changed()),
            "threshold": aligned.threshold,
            "threshold_from": aligned.threshold_origin,
            "layout": target.layout,
            "exhaustive": exhaustive,
            "model": {
                "description": detector.description,
                "notes": list(detector.notes),
                "protected": _is_protected(model),
            },
            "data": data,
            "digests": {"model": detector.digest, "data": digest(aligned.table)},
            "versions": {"redan": version("redan")},
            **main,
            "held_out": experiment.held_out(),
            "steps": main["flips"],
            "by_tensor": experiment.by_tensor() if settings.by_tensor else None,
            "sweep": None,
            "capacity": None,
            "random": [],
            "sensitivity": [],
            "inputs": inputs,
        }
        if settings.beam > 1:
            record["flips"] = experiment.strongest_continued()
        default_trials = TRIALS if exhaustive else 0
        if trials := default_trials if settings.trials is None else settings.trials:
            progress("Overwriting low bits", 0, 1)
            injector = FaultInjector(target, target.stored("float32"), settings.seed, parallel_map)
            record["sweep"] = injector.sweep()
            record["capacity"] = injector.capacity(DRAWS)
            injector = replace(injector, memory=experiment.search.memory)
            for done, rate in enumerate(sorted(set(settings.ber))):
                progress("Striking bits at random", done, len(settings.ber))
                record["random"].append(injector.random(rate, trials))
    if isinstance(target.engine, HmmEngine):
        record["sensitivity"] = sensitivity(target, record["steps"], settings.seed)
    else:
        del record["sensitivity"]
    return Bitflips(record)


def _is_protected(model: object) -> bool:
    if isinstance(model, str | os.PathLike) and container.is_container_file(Path(model)):
        return container.unpack(Path(model), allow_unsigned=True).protection is not None
    return isinstance(model, Model) and model.protection is not None


def _sampled_target(
    aligned: AlignedModel[Table], settings: BitflipSettings
) -> tuple[FaultTarget, BitflipData]:
    """The model on a sample of the rows, less those that it cannot score."""
    detector = aligned.unaligned
    total = len(aligned.table)
    table = aligned.table.take(
        np.sort(np.random.default_rng(settings.seed).permutation(total)[: settings.limit])
    )
    notes = list(table.notes)
    if len(table) < total:
        notes.append(f"The rows are a random {len(table):,} of {total:,}; --limit sets how many.")
    scores = aligned.detector.score(table.X)
    if unscored := int(np.isnan(scores).sum()):
        table = table.take(np.flatnonzero(~np.isnan(scores)))
        notes.append(f"Rows that the model cannot score are left out: {unscored:,}.")
    _require_both_classes(table, " among those that are used and that the model can score")
    if np.nanmin(scores) == np.nanmax(scores):
        raise InputError(
            f"The model gives every row of {table.source} the same score. Check that it was fitted on these "
            "columns; for XGBoost, try --zeros missing or --zeros value."
        )
    names = detector.names or [table.names[column] for column in aligned.source]
    X = take_columns(table.X, aligned.source)
    target = fault_target(detector, X, labels_of(table), names, aligned.threshold, aligned.options)
    malicious, benign = target.class_sizes
    return target, BitflipData(
        source=table.source, malicious=malicious, benign=benign, unscored=unscored, notes=notes
    )


def _require_both_classes(table: Table, where: str = "") -> None:
    for label, name in ((1, "malicious"), (0, "benign")):
        if table.y is None or not (table.y == label).any():
            raise InputError(
                f"{table.source} has no {name} rows{where}, and accuracy needs both classes. "
                "Add some, or check --label, --malicious, --benign and --limit."
            )
