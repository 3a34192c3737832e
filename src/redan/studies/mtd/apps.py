"""The paper's preparation: balanced classes of distinct 0/1 rows, split 64:16:20."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from redan.core.arrays import Ints
from redan.core.errors import InputError
from redan.data import Table, read_table
from redan.data.reading import files_in
from redan.rules.choose import choose
from redan.rules.resolve import resolve
from redan.rules.schema import Rules
from redan.rules.threat import Threat
from redan.training.splits import distinct, labels_of, row_groups

# What a file's path must hold, its data set, and the preset that applies unless rules.toml lies beside it.
KNOWN = (
    ("drebin215", "Drebin-215", "drebin"),
    ("defensedroid", "DefenseDroid", "drebin"),
    ("drebin", "DREBIN", "drebin"),
    ("sleipnir", "SLEIPNIR", "add-only"),
    ("androzoo", "AndroZoo", "drebin"),
)
# A class needs this many distinct rows to fill every part.
FEWEST = 200


@dataclass(frozen=True)
class Corpus:
    name: str
    # Distinct rows, each with one label.
    table: Table
    rules: Rules
    threat: Threat


@dataclass(frozen=True)
class Parts:
    """Positions in a corpus. The first three are balanced, and `spare` is what balancing left out."""

    train: Ints
    validation: Ints
    test: Ints
    spare: Ints
    # The test rows are divided again: those that the black-box attacker learns from, and the malware left.
    synthetic: Ints
    victims: Ints


def divide(y: Ints, most: int, seed: int) -> Parts:
    """At most `most` rows of each class, as many of one as of the other."""
    rng = np.random.default_rng(seed)
    benign, malicious = (rng.permutation(np.flatnonzero(y == label)) for label in (0, 1))
    count = min(len(benign), len(malicious), most)
    # Benign and malicious rows alternate, so every even stretch is balanced.
    pairs = np.column_stack([benign[:count], malicious[:count]])
    train, validation, test = np.split(pairs, [round(0.64 * count), round(0.8 * count)])
    synthetic, left = np.split(test, [round(0.64 * len(test))])
    spare = np.concatenate([benign[count:], malicious[count:]])
    return Parts(train.ravel(), validation.ravel(), test.ravel(), spare, synthetic.ravel(), left[:, 1])


def find_corpora(folder: Path) -> tuple[list[Corpus], list[str]]:
    """The data sets under `folder`, and a sentence on each that was passed over."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --data the folder that holds the tables.")
    found, notes = [], []
    for name, preset, files in named_files(folder):
        reasons = []
        for path in files:
            try:
                found.append(_corpus(name, path, preset))
                break
            except InputError as error:
                reasons.append(f"Passed over {name}. {error}")
        else:
            notes += reasons[:1]
    if not found:
        names = ", ".join(key for key, _, _ in KNOWN)
        raise InputError(
            f"{folder} has no labelled table of 0/1 features that this study knows. Put one of {names} "
            f"in the name of its file or folder. {' '.join(notes[:1])}".strip()
        )
    return found, notes


def named_files(folder: Path) -> Iterator[tuple[str, str, list[Path]]]:
    """Each data set's files, the largest first."""
    files = sorted(files_in([folder]), key=lambda path: (-path.stat().st_size, path))
    for key, name, preset in KNOWN:
        own = [
            path
            for path in files
            if key
            in "".join(filter(str.isalnum, f"{folder.resolve().name}{path.relative_to(folder)}".lower()))
        ]
        files = [path for path in files if path not in own]
        if own:
            yield name, preset, own


def _corpus(name: str, path: Path, preset: str) -> Corpus:
    table = read_table(path)
    y = labels_of(table)
    if not table.zero_one.all():
        raise InputError(f"{path} has columns that are not 0/1. Give a table of 0/1 features.")
    table = replace(table, X=(table.X == 1).astype(np.uint8), side=None, label=None)
    groups = row_groups(table.X)
    rows = distinct(groups, y)
    rows = rows[np.bincount(groups[rows])[groups[rows]] == 1]
    if (count := np.bincount(y[rows], minlength=2).min()) < FEWEST:
        raise InputError(f"{path} has {count} distinct rows of one class. Give at least {FEWEST} of each.")
    table, beside = table.take(rows), path.with_name("rules.toml")
    rules, source = choose(beside if beside.is_file() else preset, table)
    threat = resolve(rules, table, source)
    if threat.actions or not threat.free.any() or not threat.binary[threat.free].all():
        raise InputError(f"{source} must let 0/1 features flip, and nothing else. Edit it, or remove it.")
    return Corpus(name, table, rules, threat)
