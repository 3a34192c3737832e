"""The scan detector, its `.redan` file, and the monitor that runs it on live records."""

import copy
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn, Self

import numpy as np

from redan.core import container, signing
from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.core.integrity import Watch
from redan.core.output_kinds import SCAN_DETECTOR
from redan.core.outputs import Output, write_output
from redan.models.saved import SCAN_KIND
from redan.scan.detection.classifier import Classifier, NamedArrays
from redan.scan.detection.memory import FailureMemory
from redan.scan.detection.verdicts import AlarmLimits
from redan.scan.features import NAMES, WIDTH, SlidingWindows
from redan.scan.records import CONNECTION, Records, join_records

# Records are taken this many at a time, so that their features stay in the processor's cache.
_BLOCK_RECORDS = 512
# The source's flows, hosts and ports in the last minute, among the features.
_MINUTE_COUNTS = slice(NAMES.index("flows_60s"), NAMES.index("ports_60s") + 1)
# Secrets stay below this, so that the kernels can add small numbers to them.
SECRET_LIMIT = 2**62
# A file that lacks one of these limits has its tally off, so those of release 0.2.0 keep their meaning.
_LIMITS_ADDED = {"daily": 0.0, "answered": 0.0}


@dataclass(frozen=True, eq=False, repr=False)
class ScanDetector:
    """A classifier of single records, and in a hardened detector the long memory that weighs its scores.

    `dataclasses.replace(detector, limits=...)` gives the same classifier other limits, or none.
    """

    classifier: Classifier
    # None for a plain detector, where each score above the threshold is an alarm.
    limits: AlarmLimits | None
    # For people: "XGBoost, 100 trees".
    description: str
    threshold: float = 0.5
    # Keys the randomised limits and the hash tables.
    secret: int = 0
    # How it was built, as JSON: "kind", "seed", "data", and for XGBoost each feature's "gains".
    recipe: dict[str, object] = field(default_factory=dict)
    # From a protected file: what checks the classifier in memory, and what opening the file showed.
    watch: Watch | None = None
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<ScanDetector: {self.title}>"

    @property
    def title(self) -> str:
        """Its description, and whether it is hardened."""
        return f"{self.description}; {'hardened' if self.limits else 'plain'}"

    def monitor(self, seed: int | None = None) -> "Monitor":
        """A live instance that has seen nothing. A seed stands in for the model's own secret."""
        return Monitor(self, seed)

    def detector(self, options: object = None) -> NoReturn:
        """Refuse. This is how `redan.audit` asks a model for its scores of single rows."""
        raise InputError("This is a scan detector, which reads connection logs. Use `redan scan audit`.")

    def pack(self) -> bytes:
        """The bytes of its file. One that was read from a protected file stays protected."""
        if self.watch:
            self.watch.check()
        arrays: NamedArrays = {}
        limits = asdict(self.limits) if self.limits else {}
        limits = {name: float(value) for name, value in limits.items() if value != _LIMITS_ADDED.get(name)}
        meta = {
            "model": self.classifier.encode(arrays),
            "limits": limits or None,
            "description": self.description,
            "threshold": float(self.threshold),
            "secret": int(self.secret),
            "recipe": self.recipe,
        }
        plain = container.pack(container.Contents(SCAN_KIND, meta, arrays))
        return signing.seal(plain, signing.model_key()) if self.watch else plain

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.redan` file at `path`. It replaces only an earlier scan detector."""
        write_output(Output(Path(path), SCAN_DETECTOR), self.pack())


def open_detector(path: str | os.PathLike[str]) -> ScanDetector:
    """Read a scan detector's `.redan` file. Nothing in it is run."""
    return detector_from(container.unpack(Path(path)), Path(path))


def detector_from(contents: container.Contents, path: Path) -> ScanDetector:
    """The scan detector in the unpacked `contents` of the file at `path`."""
    if contents.kind != SCAN_KIND:
        raise InputError(f"{path} is not a scan detector. Make one with: redan scan train --out scan.redan")
    try:
        match contents.meta:
            case {
                "model": node,
                "limits": dict() | None as limits,
                "description": str(description),
                "threshold": float(threshold),
                "secret": int(secret),
                "recipe": dict(recipe),
            } if math.isfinite(threshold) and 0 <= secret < SECRET_LIMIT:
                classifier = Classifier.decode(node, contents.arrays)
                return ScanDetector(
                    classifier=classifier,
                    limits=None if limits is None else AlarmLimits(**_LIMITS_ADDED | limits),
                    description=description,
                    threshold=threshold,
                    secret=secret,
                    recipe=recipe,
                    watch=Watch(classifier) if contents.protection else None,
                    notes=contents.protection.notes if contents.protection else (),
                )
        raise ValueError("its header is incomplete")
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"{path} is not a valid scan detector: {error}. Train it again, or upgrade Redan if it is newer."
        ) from error


class Monitor:
    """A detector at work. Give it records in order of time, one or many at once: the verdicts are alike."""

    def __init__(self, detector: ScanDetector, seed: int | None = None) -> None:
        self.detector = detector
        self._secret = detector.secret
        self.reset(seed)

    def reset(self, seed: int | None = None) -> None:
        """Forget every record. A seed also draws the randomised limits anew."""
        if seed is not None:
            self._secret = int(seed) % SECRET_LIMIT
        self.windows = SlidingWindows(self._secret)
        self._memory = FailureMemory(self.detector.limits, self.detector.threshold, self._secret)
        # The features of the last record.
        self.features: Floats = np.zeros(WIDTH)

    def copy(self) -> Self:
        """An independent monitor that has seen the same records."""
        clone = copy.copy(self)
        clone.windows = self.windows.copy()
        clone._memory = self._memory.copy()
        return clone

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that it remembers. Setting them restores a monitor of the same detector."""
        return [*self.windows.arrays, *self._memory.arrays]

    @arrays.setter
    def arrays(self, arrays: list[np.ndarray]) -> None:
        count = len(self.windows.arrays)
        self.windows.arrays, self._memory.arrays = arrays[:count], arrays[count:]

    def observe(self, records: Records) -> Records:
        """A `verdicts.VERDICT` for each record: its fields "score" and "alarm" are arrays."""
        if records.dtype != CONNECTION:
            raise InputError("A monitor takes connection records. Read them with redan.scan.logs.read_log.")
        if records.ndim != 1 or not records.flags.c_contiguous:
            records = join_records([np.ravel(records)])
        score: Callable[[Floats], Floats] = self.detector.classifier.scores
        if self.detector.watch:
            score = partial(self.detector.watch.scores, score)
        scores = np.empty(len(records))
        log_counts = np.empty((len(records), 3))
        for start in range(0, len(records), _BLOCK_RECORDS):
            block = slice(start, start + _BLOCK_RECORDS)
            rows = self.windows.push(records[block])
            scores[block] = score(rows)
            log_counts[block] = rows[:, _MINUTE_COUNTS]
            self.features = rows[-1]
        verdicts = self._memory.judge(records, scores)
        # This undoes log1p, and adds a half so that the cast to integers rounds.
        verdicts["minute"] = np.exp(log_counts) - 0.5
        return verdicts
