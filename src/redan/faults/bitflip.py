"""`redan bitflip` from start to finish."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np

from redan.core.arrays import Ints, take_columns
from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.data import Table, digest
from redan.faults.engines.markov import Markov
from redan.faults.engines.recurrent import Recurrent
from redan.faults.experiment import Entry, Experiment
from redan.faults.noise import Noise
from redan.faults.opening import subject_of
from redan.faults.sensitivity import log_likelihoods, sensitivity
from redan.faults.settings import BitflipSettings
from redan.faults.view import document, lines
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Lstm
from redan.models.inputs import open_inputs, threshold_in_force
from redan.report.commands import flags
from redan.report.displayable import Displayable
from redan.report.document import Document
from redan.report.folder import FORMAT, save

# Random trials at each rate, and draws at each number of overwritten bits.
TRIALS, DRAWS = 30, 10
# An LSTM takes a step for each column of each row, so by default it gets a sample, and no random faults.
LSTM_ROWS = 1_000


@dataclass(frozen=True, eq=False, repr=False)
class Bitflips(Displayable):
    """`record` is what result.json holds."""

    record: dict[str, Any]

    @property
    def baseline(self) -> float:
        return self.record["baseline"]

    @property
    def flips(self) -> list[Entry]:
        return self.record["flips"]

    def __repr__(self) -> str:
        return "\n".join(lines(self.record))

    def document(self) -> Document:
        return document(self.record)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write result.json and report.html, or leave the folder as it was."""
        save(folder, self.record, self.document())


@contextmanager
def threads(jobs: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` on this many threads."""
    with ThreadPoolExecutor(jobs) as pool:
        yield pool.map if jobs > 1 else map


def bitflip_table(
    model: Any, table: Table, settings: BitflipSettings, options: Options, progress: Progress
) -> Bitflips:
    """Find the bits of `model` whose flips do the most damage on the rows of `table`."""
    _both_classes(table, "")
    aligned = open_inputs(model, table, options)
    detector = aligned.unaligned
    options = aligned.options
    if detector.stateful or detector.session is not None:
        raise InputError(
            "The model has no one verdict on a row, so flips cannot be compared. Give a fixed model."
        )
    if settings.limit is None and _is_lstm(detector):
        settings = replace(settings, limit=LSTM_ROWS)
    table, inputs = aligned.table, aligned.source
    whole, table = table, table.take(_sample(len(table), settings))
    notes = [f"The rows are a random {len(table):,} of {len(whole):,}; --limit sets how many."] * (
        len(table) < len(whole)
    )
    scores = detector.score(take_columns(table.X, inputs))
    if unscored := int(np.isnan(scores).sum()):
        table = table.take(np.flatnonzero(~np.isnan(scores)))
        notes.append(f"Rows that the model cannot score are left out: {unscored:,}.")
    _both_classes(table, " among those that are used and that the model can score")
    if np.nanmin(scores) == np.nanmax(scores):
        raise InputError(
            f"The model gives every row of {table.source} the same score. Check that it was fitted on these "
            "columns; for XGBoost, try --zeros missing or --zeros value."
        )
    threshold, origin = threshold_in_force(detector, settings.threshold)
    names = [table.names[column] for column in inputs] if detector.names is None else detector.names
    subject = subject_of(detector, take_columns(table.X, inputs), table.y, names, threshold, options)

    recurrent = isinstance(subject.engine, Recurrent)
    trials = (0 if recurrent else TRIALS) if settings.trials is None else settings.trials
    with threads(options.jobs) as spread:
        experiment = Experiment(subject, settings, spread, progress)
        found: Entry = experiment.main() | {"held_out": experiment.held_out()}
        found["steps"] = found["flips"]
        if settings.beam > 1:
            found["flips"] = experiment.beamed()
        found["by_tensor"] = experiment.by_tensor() if settings.by_tensor else None
        found |= _unaimed(experiment, trials)
    if isinstance(subject.engine, Markov):
        found["start"]["log_likelihood"] = log_likelihoods(subject, experiment.search.start().now)
        found["sensitivity"] = sensitivity(subject, found["steps"], settings.seed)
    record = {
        "format": FORMAT,
        "kind": "bitflip",
        **{name: getattr(settings, name) for name in ("storage", "aim", "sign_bit")},
        "beam": int(settings.beam),
        "seed": int(settings.seed),
        "options": flags(**settings.changed()),
        "threshold": float(threshold),
        "threshold_from": origin,
        "layout": subject.layout,
        "exhaustive": not recurrent,
        "model": {"description": detector.description, "notes": list(detector.notes)},
        "data": {
            "source": table.source,
            "malicious": subject.totals[0],
            "benign": subject.totals[1],
            "unscored": unscored,
            "notes": [*table.notes, *notes],
        },
        "digests": {"model": detector.digest, "data": digest(whole)},
        "versions": {"redan": version("redan")},
    }
    return Bitflips(record | found)


def _both_classes(table: Table, where: str) -> None:
    for label, name in ((1, "malicious"), (0, "benign")):
        if table.y is None or not (table.y == label).any():
            raise InputError(
                f"{table.source} has no {name} rows{where}, and accuracy needs both classes. "
                "Add some, or check --label, --malicious, --benign and --limit."
            )


def _is_lstm(detector: Detector) -> bool:
    try:
        return detector.source is None and isinstance(detector.lower().form, Lstm)
    except NotLowerable:
        return False


def _sample(rows: int, settings: BitflipSettings) -> Ints:
    return np.sort(np.random.default_rng(settings.seed).permutation(rows)[: settings.limit])


def _unaimed(experiment: Experiment, trials: int) -> Entry:
    if not trials:
        return {"sweep": None, "capacity": None, "random": []}
    subject, settings, progress = experiment.subject, experiment.settings, experiment.progress
    progress("Overwriting low bits", 0, 1)
    floats = Noise(subject, subject.stored("float32"), settings.seed, experiment.spread)
    found: Entry = {"sweep": floats.sweep(), "capacity": floats.capacity(DRAWS), "random": []}
    stored = replace(floats, memory=experiment.search.memory)
    for done, rate in enumerate(sorted(set(settings.ber))):
        progress("Striking bits at random", done, len(settings.ber))
        found["random"].append(stored.random(float(rate), int(trials)))
    return found
