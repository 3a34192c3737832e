"""What the studies share: the settings of a run, the description of a paper, and tables of figures."""

import math
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Literal, NotRequired

import numpy as np
from numpy.typing import ArrayLike
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from redan.core.errors import InputError
from redan.core.progress import Progress, no_progress
from redan.core.validation import Seed, validate_fields
from redan.report.folder import FORMAT

# What an experiment yields: a table's key, a row, a column, and the value there. NaN means undefined.
Figure = tuple[str, str, str, float]
# A table: for each row and column, one value from each seed.
Rows = dict[str, dict[str, list[float | None]]]
Tables = dict[str, Rows]


@dataclass(frozen=True)
class StudySettings:
    """The options of `redan reproduce`."""

    data: Path | None = None
    quick: bool = False
    seed: Seed = 0
    jobs: int = 1
    progress: Progress = no_progress

    def __post_init__(self) -> None:
        validate_fields(self)

    def seeds(self, count: int = 3) -> list[int]:
        """Consecutive seeds, one for each repetition of the experiments. A quick run has one."""
        return [(self.seed + offset) % 2**32 for offset in range(1 if self.quick else count)]

    def data_folder(self) -> Path:
        if self.data is None:
            raise InputError("This study runs on data sets. Name their folder with --data.")
        if not self.data.is_dir():
            raise InputError(f"{self.data} is not a folder. Name the folder of data sets with --data.")
        return self.data


@dataclass(frozen=True)
class PaperTable:
    """How to show one table of figures, and what the paper says of the same experiment."""

    title: str
    explanation: str
    # The paper's finding, as a sentence below the table.
    finding: str = ""
    # The paper's figures, as a further column: for each possible heading, the figure of each row.
    reported: dict[str, dict[str, str]] = field(default_factory=dict)
    # Shares are shown in percent, and counts as whole numbers.
    unit: Literal["share", "number", "count"] = "share"
    # Whether a last row gives the mean of the others.
    averaged: bool = False


@dataclass(frozen=True)
class Paper:
    """The contents of a study's paper.toml."""

    title: str
    # Each way in which the study departs from the paper.
    differences: list[str]
    tables: dict[str, PaperTable] = field(default_factory=dict)
    # Further figures of the paper, by topic, for a study that lays out its own tables.
    figures: dict[str, dict[str, str]] = field(default_factory=dict)


def read_paper(package: str) -> Paper:
    text = (resources.files(package) / "paper.toml").read_text(encoding="utf-8")
    return TypeAdapter(Paper).validate_python(tomllib.loads(text))


class StudyResult(TypedDict):
    """The fields that every PAPER.json has."""

    format: int
    kind: Literal["reproduction"]
    paper: str
    seeds: list[int]
    differences: list[str]
    # What this run left out, and why.
    notes: list[str]
    # The command that repeats the run.
    command: NotRequired[list[str]]


def common_fields(paper: Paper, seeds: list[int], notes: list[str]) -> StudyResult:
    return StudyResult(
        format=FORMAT,
        kind="reproduction",
        paper=paper.title,
        seeds=seeds,
        differences=list(paper.differences),
        notes=notes,
    )


def add_figures(tables: Tables, figures: Iterable[Figure], repetition: int = 0, repetitions: int = 1) -> None:
    """Store the figures of one seed. A value that is undefined, or that a seed never yields, is None."""
    for table, row, column, value in figures:
        values = tables.setdefault(table, {}).setdefault(row, {}).setdefault(column, [None] * repetitions)
        values[repetition] = float(value) if math.isfinite(value) else None


def mean(values: ArrayLike) -> float:
    """The mean of the values that are not NaN, or NaN if there is none."""
    array = np.asarray(values, np.float64)
    defined = array[~np.isnan(array)]
    return float(defined.mean()) if len(defined) else math.nan
