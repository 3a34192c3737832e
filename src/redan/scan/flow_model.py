"""A model of single flows on a live log. Each batch of the log is read as `redan predict` reads a file."""

import gc
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from redan.core import container
from redan.core.errors import InputError, listing
from redan.core.text import plural
from redan.data import Table
from redan.data.assemble import assemble
from redan.data.flows import zeek
from redan.data.flows.layouts import in_own_spelling
from redan.data.labels import AUTOMATIC
from redan.data.positional import shares_names
from redan.data.raw_table import RawTable
from redan.data.streams import read_errors
from redan.models.detector import Detector, Options
from redan.models.inputs import open_alone, open_readings
from redan.models.saved import open_model
from redan.scan.detection.verdicts import VERDICT, Reason
from redan.scan.records import BENIGN, SCAN, Records

# More lines than this that are refused before any is read show a model that does not fit the log.
_FEW_REFUSALS = 8


class FlowModel:
    """Any model that names its inputs as the log's table does. `model` is as for `as_detector`."""

    def __init__(self, model: object, options: Options) -> None:
        if isinstance(model, str | os.PathLike):
            # A library's file is opened with the first flows, which may be long in coming.
            with read_errors(path := Path(model)):
                path.stat()
            model = open_model(path) if container.is_container_file(path) else path
        self._model = model
        self._options = options
        self._detector: Detector | None = None
        # The features of the batch for which it was opened.
        self._features: set[str] = set()
        self._read = self._unscored = self._in_doubt = 0
        # The flows that have a cell which the model's table refuses, and the first refusal.
        self.refused = 0
        self._refusal: InputError | None = None

    def notes(self) -> list[str]:
        """What the user should know about the flows so far."""
        notes = list(self._detector.notes if self._detector else ())
        if self.refused:
            notes.append(f"Passed over {plural(self.refused, 'line')} for the model. First: {self._refusal}")
        if self._unscored:
            notes.append(f"The model could not score {plural(self._unscored, 'flow')}.")
        if self._in_doubt:
            notes.append(
                f"The model flags {plural(self._in_doubt, 'flow')} under only one reading of unset cells, "
                "and they count as flagged. Give --unset missing or --unset zero, as you deploy it."
            )
        return notes

    def mark(self, records: Records, cells: pl.DataFrame) -> None:
        """Score the flows in `cells`. Their `records` get the score, and if flagged the label SCAN.

        Flows with a damaged cell are found by bisection and passed over, unless they are most of the log.
        """
        pending = [slice(0, len(records))]
        while pending:
            rows = pending.pop()
            try:
                self._score(records[rows], cells[rows])
                self._read += rows.stop - rows.start
            except InputError as error:
                if (middle := (rows.start + rows.stop) // 2) > rows.start:
                    pending += [slice(middle, rows.stop), slice(rows.start, middle)]
                    continue
                self.refused += 1
                self._refusal = self._refusal or error
                if self.refused > max(self._read, _FEW_REFUSALS):
                    raise
        if self._refusal and not self._read:
            raise self._refusal

    def _score(self, records: Records, cells: pl.DataFrame) -> None:
        # The last batch's tables are held by reference cycles, which the command collects only rarely.
        gc.collect(0)
        raw = replace(RawTable.of_frame("The log", cells), dtypes={}, parsed=True)
        raw = in_own_spelling(zeek.split_joined_labels(raw))
        table = assemble([raw], AUTOMATIC, need_labels=False, from_file=True)
        assert isinstance(table, Table)
        readings = open_readings(self._opened_for(table), table, self._options).readings
        scores = np.array([reading.detector.score(reading.table.X) for reading in readings])
        flagged = scores > readings[0].threshold
        records["score"] = np.fmax.reduce(scores)
        records["label"] = np.where(flagged.any(axis=0), SCAN, BENIGN)
        self._unscored += int(np.isnan(records["score"]).sum())
        self._in_doubt += int((flagged.any(axis=0) & ~flagged.all(axis=0)).sum())

    def observe(self, records: Records) -> Records:
        """A `VERDICT` for each record that `mark` has seen."""
        verdicts = np.zeros(len(records), VERDICT)
        verdicts["score"] = records["score"].astype(float).round(6)
        verdicts["alarm"] = verdicts["first"] = records["label"] == SCAN
        verdicts["reason"][verdicts["alarm"]] = Reason.MODEL
        return verdicts

    def _opened_for(self, table: Table) -> Detector:
        """The model. Some files list no text values, so a library's is opened again for new ones."""
        if self._detector and (self._detector.native or self._features.issuperset(table.names)):
            return self._detector
        detector = open_alone(self._model, self._options, table)
        # Matching by position would depend on the text values that each batch happens to have.
        if detector.names is None or not shares_names(table, detector.names):
            raise InputError(
                f"The model does not name its inputs as the log does, which has {listing(table.names, 4)}. "
                "Give a model fitted on a table of such flows, or a detector from `redan scan train`."
            )
        self._detector = detector
        self._features = set(table.names)
        return detector
