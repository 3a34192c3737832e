"""What a followed watch keeps on disk: a checkpoint, and a journal of the alerts since.

After a kill, the watch goes back to the checkpoint and reads the log from there again. So no alert is lost,
and the journal keeps it from repeating those that it finds a second time.
"""

import zipfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from redan.core.errors import InputError
from redan.core.output_kinds import starts_with
from redan.core.outputs import Output, OutputKind, atomic_write, check_outputs
from redan.scan.alerting.journal import AppendedFile

# Raise it with any change to what is saved. It names the archive's first member.
_FORMAT = "redan-watch-2"
_CHECKPOINT = OutputKind("the state of `redan watch`", starts_with(rb"PK\x03\x04.{26}redan-watch-"))
_JOURNAL = OutputKind("the journal of `redan watch`", starts_with(rb'\s*\{"ts": [\d.e+]+, "id": "'))


class StateFolder:
    """The folder of one watch, which is locked until `journal` is closed. `out` is the file of alerts."""

    def __init__(self, folder: Path, out: AppendedFile | None = None) -> None:
        self._checkpoint = Output(folder / "checkpoint.npz", _CHECKPOINT)
        journal = Output(folder / "journal.jsonl", _JOURNAL)
        check_outputs(self._checkpoint, journal)
        self.journal = AppendedFile(journal.path)
        self._out = out

    def load(self) -> dict[str, np.ndarray]:
        """The arrays last saved; none in a new folder."""
        path = self._checkpoint.path
        if not path.exists():
            return {}
        try:
            with np.load(path, allow_pickle=False) as archive:
                if _FORMAT not in archive:
                    raise ValueError("another release wrote it")
                return dict(archive)
        except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(
                f"Cannot resume from {path}: {error}. Delete it, and the log is read from its top."
            ) from error

    def save(self, arrays: Iterable[tuple[str, np.ndarray]], *, caught_up: bool) -> None:
        """Replace the checkpoint. If it is `caught_up` with earlier runs, no alert can be found again."""
        if self._out:
            self._out.sync()
        with atomic_write(self._checkpoint) as (file,), zipfile.ZipFile(file, "w") as archive:
            # As `np.savez`, which would copy each array on the way.
            for name, array in chain([(_FORMAT, np.zeros(0))], arrays):
                with archive.open(f"{name}.npy", "w") as member:
                    npy.write_array_header_2_0(member, npy.header_data_from_array_1_0(array))
                    member.write(array.reshape(-1).view(np.uint8).data)
        if caught_up:
            self.journal.clear()
