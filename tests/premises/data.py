"""Synthetic tables in every container and cell type, and the rules that go with them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse

TRAINING_ROWS = 150
AUDITED_ROWS = 30
FRAMES = ("pandas", "polars")
FILES = ("csv", "parquet")
CONTAINERS = ("array", "sparse", *FRAMES, *FILES)
NUMERIC_CELLS = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")
TEXT_CELLS = ("text", "categorical", "numeric text")
# A set-up is ordinary if it has no other awkward cells than these.
ORDINARY = {"nan", "ties", "stored zeros"}
AWKWARD = {"nan": 0.3, "ties": 0.3, "stored zeros": 0.3, "infinity": 0.1, "na spellings": 0.15, "large": 0.15}
EDITABLE = ("a", "b", "c")
FROZEN = ("d", "e")
TEXT = "proto"
# An editable column holds the whole numbers from its offset to this much above it.
SPAN = 5
# For each type, an offset at which it still holds every whole number, and at which a narrower one does not.
LARGE_OFFSETS = {"float16": 2000, "float32": 10**7, "float64": 2**25, "int32": 2**25, "int64": 2**33}
LABELS = {
    "0/1": (0, 1),
    "-1/1": (-1, 1),
    "bool": (False, True),
    "words": ("benign", "malware"),
    "words, malicious first": ("normal", "attack"),
    "many numbers": (0, 1, 2),
    "many words": ("normal", "dos", "scan", "bot"),
}


def pick(rng, choices):
    """One of a sequence, or one key of a dictionary of weights."""
    weights = np.array(list(choices.values()), float) if isinstance(choices, dict) else np.ones(len(choices))
    return list(choices)[rng.choice(len(choices), p=weights / weights.sum())]


@dataclass(frozen=True)
class Edit:
    """What the rules allow in one column."""

    allow: str
    price: float
    # The values that an edit may set.
    values: tuple
    binary: bool = False


@dataclass(frozen=True)
class Data:
    container: str
    cells: str
    awkward: frozenset
    # The rows as their owner loads them. For a file, that is by pandas.
    training: pd.DataFrame
    audited: pd.DataFrame
    training_labels: np.ndarray
    audited_labels: np.ndarray
    benign: object
    # Whether the model is given frames. For a file, the owner may hand it the bare array.
    named: bool
    edits: dict
    path: Path | None

    @property
    def text_columns(self):
        return [name for name in self.training if not pd.api.types.is_numeric_dtype(self.training[name])]

    def contained(self, frame):
        """The rows as the owner hands them to the model."""
        if self.container == "polars":
            return pl.from_pandas(frame)
        if self.named:
            return frame
        cells = frame.to_numpy(np.result_type(*frame.dtypes))
        if self.container != "sparse":
            return cells
        stored = cells != 0
        if "stored zeros" in self.awkward:
            stored[:, ::2] = True
        return sparse.csr_matrix((cells[stored], np.nonzero(stored)), shape=cells.shape)

    def audit_name(self, column):
        """What Redan calls a column."""
        return f"f{self.audited.columns.get_loc(column)}" if self.container in ("array", "sparse") else column

    def rules(self):
        features = []
        for column, edit in self.edits.items():
            entry = {"names": [self.audit_name(column)], "allow": edit.allow, "price": edit.price}
            if edit.binary:
                entry["binary"] = True
            elif column != TEXT:
                entry |= {"integer": True, "min": edit.values[0], "max": edit.values[-1]}
            features.append(entry)
        return {"default": "none", "features": features}


def draw_data(rng, folder, containers, labelings, cell_types=None):
    """A table in one of these containers, with one of these kinds of label."""
    container = pick(rng, containers)
    is_matrix = container in ("array", "sparse")
    cells = pick(
        rng, cell_types or (NUMERIC_CELLS if is_matrix else (*NUMERIC_CELLS, *["mixed", *TEXT_CELLS] * 2))
    )
    if cells == "float16" and container == "sparse":
        cells = "float32"
    wanted = {name for name, chance in AWKWARD.items() if rng.random() < chance}
    frame, risk, edits, awkward = _numeric_columns(rng, cells, wanted)
    if cells in TEXT_CELLS:
        risk = risk + _add_text_column(rng, frame, cells, wanted, awkward)
    if container == "sparse" and "stored zeros" in wanted:
        awkward.add("stored zeros")
    classes = LABELS[pick(rng, labelings)]
    labels = _labels(rng, frame, risk, classes)
    if "infinity" in wanted and frame["d"].dtype.kind == "f":
        rows = TRAINING_ROWS + rng.choice(AUDITED_ROWS, 3, replace=False)
        frame.loc[rows, "d"] = np.array([np.inf, np.inf, -np.inf], frame["d"].dtype)
        awkward.add("infinity")

    training, audited, path = frame[:TRAINING_ROWS], frame[TRAINING_ROWS:].reset_index(drop=True), None
    if container in FILES:
        missing = ""
        if container == "csv" and "na spellings" in wanted and frame.isna().any(axis=None):
            missing = pick(rng, ("NA", "NaN", "null", "N/A", "None"))
            awkward.add("na spellings")
        # Some owners fit on the frame that they later write out, and some on what they read back.
        if cells in TEXT_CELLS or rng.random() < 0.5:
            training = _through_file(
                training, labels[:TRAINING_ROWS], folder / f"training.{container}", missing
            )
        path = folder / f"audited.{container}"
        audited = _through_file(audited, labels[TRAINING_ROWS:], path, missing)
    if TEXT in audited and not pd.api.types.is_numeric_dtype(audited[TEXT]) and rng.random() < 0.7:
        edits[TEXT] = Edit("both", 1, tuple(pd.concat([training[TEXT], audited[TEXT]]).unique()))
    return Data(
        container=container,
        cells=cells,
        awkward=frozenset(awkward),
        training=training,
        audited=audited,
        training_labels=labels[:TRAINING_ROWS],
        audited_labels=labels[TRAINING_ROWS:],
        benign=classes[0],
        named=container in FRAMES or (container in FILES and (cells in TEXT_CELLS or rng.random() < 0.7)),
        edits=edits,
        path=path,
    )


def _numeric_columns(rng, cells, wanted):
    """The columns, how malicious each row looks, the edits allowed, and the awkward cells that were used."""
    count = TRAINING_ROWS + AUDITED_ROWS
    columns, edits, awkward, risk = {}, {}, wanted & {"ties"}, np.zeros(count)
    for name in (*EDITABLE, *FROZEN):
        dtype = (
            cells
            if cells in NUMERIC_CELLS
            else pick(rng, NUMERIC_CELLS if cells == "mixed" else ("float64", "int64"))
        )
        is_float, span = dtype.startswith("float"), 1 if dtype == "bool" else SPAN
        values = rng.integers(0, span + 1, count).astype(float)
        if is_float and "ties" not in wanted and name in ("c", *FROZEN):
            values = np.round(rng.uniform(0, span, count), 2) * (rng.random(count) < 0.8)
        risk += pick(rng, (-1, 1)) * rng.uniform(0.4, 1) * values / span * (2 if name in FROZEN else 1)
        offset = 0
        if "large" in wanted and name == "a" and dtype in LARGE_OFFSETS:
            offset = LARGE_OFFSETS[dtype]
            awkward.add("large")
        if "large" in wanted and name == "e" and dtype in ("float32", "float64", "int64"):
            values = values * 1e12
            awkward.add("large")
        if "nan" in wanted and name in ("b", "e") and is_float:
            values[rng.random(count) < 0.12] = np.nan
            awkward.add("nan")
        columns[name] = (values + offset).astype(dtype)
        if name in EDITABLE[:2] or (name in EDITABLE and rng.random() < 0.5):
            allow = pick(rng, ("increase", "decrease", "both", "both"))
            edits[name] = Edit(
                allow, pick(rng, (1, 1, 2)), tuple(range(offset, offset + span + 1)), span == 1
            )
    return pd.DataFrame(columns), risk, edits, awkward


def _add_text_column(rng, frame, cells, wanted, awkward):
    """Put a text column among the others. Gives what it adds to each row's risk."""
    values = ["tcp", "udp", "icmp"]
    if cells == "numeric text":
        values = list(pick(rng, [("80", "443", "53"), ("1", "01", "1.0"), ("6", "17", "other")]))
    if "na spellings" in wanted:
        values[2] = pick(rng, ("NA", "None", "-", "null", " tcp", "TCP"))
        awkward.add("na spellings")
    if "nan" in wanted:
        values.append(None)
        awkward.add("nan")
    codes = rng.integers(0, len(values), len(frame))
    column = pd.Series(
        [values[code] for code in codes], dtype="category" if cells == "categorical" else "str"
    )
    frame.insert(int(rng.integers(frame.shape[1] + 1)), TEXT, column)
    return rng.normal(0, 0.5, len(values))[codes]


def _labels(rng, frame, risk, classes):
    noisy = risk + rng.normal(0, 0.25, len(risk))
    is_malicious = noisy > np.median(noisy)
    # With many classes, one column tells the attacks apart, but not well.
    rank = (frame["c"].rank(method="first", pct=True).to_numpy() + rng.normal(0, 0.3, len(risk))) % 1
    return np.array(classes)[np.where(is_malicious, 1 + (rank * (len(classes) - 1)).astype(int), 0)]


def _through_file(frame, labels, path, missing):
    """Write the rows to a file, and give them as pandas reads them back."""
    if path.suffix == ".csv":
        frame.assign(label=labels).to_csv(path, index=False, na_rep=missing)
        return pd.read_csv(path).drop(columns="label")
    frame.assign(label=labels).to_parquet(path)
    return pd.read_parquet(path).drop(columns="label")
