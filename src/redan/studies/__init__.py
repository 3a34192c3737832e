"""The experiments of four published papers, run again on the data at hand.

Each paper is a package with `run(settings)`, which returns its result as JSON, and `document(result)`, which
describes it. Its paper.toml holds what the paper reports. `harness` and `view` are shared by all four.
"""

from typing import Literal, get_args

PaperName = Literal["adv-bot", "bit-level", "mtd", "port-scan"]
PAPERS: tuple[PaperName, ...] = get_args(PaperName)


def study_module(paper: str) -> str:
    return f"redan.studies.{paper.replace('-', '_')}"
