"""`redan.api.reproduce`: running a paper's experiments, and saving their report."""

import importlib
import os
from dataclasses import dataclass
from pathlib import Path

from redan.core.errors import InputError
from redan.core.output_kinds import study_outputs
from redan.core.outputs import atomic_write, check_outputs
from redan.core.progress import Progress, no_progress
from redan.core.threads import thread_count
from redan.report.commands import flags
from redan.report.displayable import Displayable
from redan.report.document import Document
from redan.report.folder import dump
from redan.report.markdown import markdown
from redan.studies import PAPERS, PaperName, study_module
from redan.studies.harness import StudyResult, StudySettings


@dataclass(frozen=True, repr=False)
class Reproduction(Displayable):
    """A paper's experiments, run again. `record` is what PAPER.json holds."""

    paper: PaperName
    record: StudyResult

    def document(self) -> Document:
        return importlib.import_module(study_module(self.paper)).document(self.record)


def reproduce(
    paper: PaperName,
    data: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    quick: bool = False,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> Reproduction:
    """Run a paper's experiments, and set its figures beside ours.

    Args:
        paper: "adv-bot", "bit-level", "mtd" or "port-scan".
        data: The folder of data sets, searched at any depth. Only "port-scan" can do without it.
        out: A folder for PAPER.json, PAPER.md and PAPER.html.
        quick: Whether to take one seed and few rows, to see that the study runs.
        seed: The first seed. Where a study is repeated, it takes the next two as well.
        jobs: Threads, or for "port-scan" processes, which a script must start under
            `if __name__ == "__main__":`. By default, one for each core.
        progress: Called with the stage, the steps done and the steps in all.
    """
    if paper not in PAPERS:
        raise InputError(f"There is no study {paper!r}. Choose from: {', '.join(PAPERS)}.")
    folder = None if data is None else Path(data)
    settings = StudySettings(data=folder, quick=quick, seed=seed, jobs=thread_count(jobs), progress=progress)
    outputs = [] if out is None else study_outputs(Path(out), paper)
    check_outputs(*outputs)
    result = Reproduction(paper, importlib.import_module(study_module(paper)).run(settings))
    result.record["command"] = ["redan", "reproduce", paper, *flags(data=folder, quick=quick, seed=seed)]
    if outputs:
        document = result.document()
        with atomic_write(*outputs) as (page_file, markdown_file, record_file):
            dump(page_file, record_file, result.record, document)
            markdown_file.write(markdown(document).encode())
    return result
