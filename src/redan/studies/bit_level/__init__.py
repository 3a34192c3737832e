"""`redan reproduce bit-level`: the paper's experiments on Drebin-215, its figures beside ours."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from redan.core.errors import InputError
from redan.core.progress import Progress
from redan.data import Table, read_table
from redan.faults.bitflip import threads
from redan.studies.bit_level.experiments import Size, divide, examine
from redan.studies.bit_level.paper import DIFFERENCES, MODELS, SPLITS, TITLE
from redan.studies.bit_level.view import document
from redan.studies.mtd.apps import FEWEST, named_files
from redan.studies.tables import opening
from redan.training.kinds import kind_named
from redan.training.splits import distinct, labels_of, row_groups

__all__ = ["document", "run"]

_BRIEFLY = {"hmm": {"iterations": 5}, "lstm": {"updates": 10, "hidden": 8}, "mlp": {"max_iter": 20}}
QUICK = Size(rows=600, flips=5, mlp_flips=5, beam=2, draws=1, lstm_rows=40, settings=_BRIEFLY)


def run(folder: Path, quick: bool, seed: int, jobs: int, progress: Progress) -> dict[str, Any]:
    """Every figure of both splits, as JSON. `quick` takes few rows and flips, and trains briefly."""
    size, table, kinds = QUICK if quick else Size(), _apps(folder), []
    notes = ["This is a quick run of barely trained models. Its figures say nothing of the paper."] * quick
    for kind, name in MODELS.items():
        try:
            kind_named(kind)
            kinds.append(kind)
        except InputError as error:
            notes.append(f"The {name} is left out. {error}")
    splits: dict[str, Any] = {}
    with threads(jobs) as spread:
        for split in SPLITS:
            train, test, leaked = divide(table, split, size, seed)
            models: dict[str, Any] = {}
            for kind in kinds:
                progress("Running the experiments", len(splits) * len(kinds) + len(models), 2 * len(kinds))
                models[kind] = examine(kind, table.take(train), table.take(test), size, seed, spread)
            splits[split] = {"train": len(train), "test": len(test), "leaked": leaked, "models": models}
    return opening(TITLE, [seed], size, DIFFERENCES, notes) | {"splits": splits}


def _apps(folder: Path) -> Table:
    """Drebin-215, with its few missing cells as 0."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --data the folder that holds Drebin-215.")
    path = next((files[0] for name, _, files in named_files(folder) if name == "Drebin-215"), None)
    if path is None:
        raise InputError(f"{folder} has no Drebin-215. Put drebin215 in the name of its file or folder.")
    table = read_table(path)
    y = labels_of(table)
    if not table.zero_one.all() or np.bincount(y[distinct(row_groups(table.X), y)]).min() < FEWEST // 2:
        raise InputError(
            f"{path} is not Drebin-215. Give 0/1 features, with {FEWEST // 2} or more distinct rows a class."
        )
    return replace(table, X=(table.X == 1).astype(np.uint8), side=None, label=None)
