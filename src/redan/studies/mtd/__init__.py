"""`redan reproduce mtd`: the paper's experiments on the tables at hand, its figures beside ours."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from redan.core.progress import Progress
from redan.studies.mtd.apps import find_corpora
from redan.studies.mtd.arena import Arena, Figure, Size
from redan.studies.mtd.paper import DIFFERENCES, TITLE
from redan.studies.mtd.queries import feature_figures, query_figures
from redan.studies.mtd.ranking import ranking_figures
from redan.studies.mtd.transfers import Transfers, metrics
from redan.studies.mtd.view import document
from redan.studies.tables import Rows, enter, opening, seeds_from

__all__ = ["document", "run"]

SEEDS = 3
QUICK = Size(rows=1000, attacked=30, audited=40, synthetic=(10,), training=(25,), effort=0.05)


def run(folder: Path, quick: bool, seed: int, jobs: int, progress: Progress) -> dict[str, Any]:
    """Every figure of every seed, as JSON. `quick` takes one seed and few rows."""
    size, seeds = (QUICK, [seed]) if quick else (Size(), seeds_from(seed, SEEDS))
    corpora, notes = find_corpora(folder)
    data = []
    for corpus in corpora:
        tables: dict[str, Rows] = {}
        for at, own in enumerate(seeds):
            arena = Arena(corpus, size, own, jobs)
            # A library's sums depend on its number of threads, and one seed must give one result.
            with threadpool_limits(1):
                for figure in _figures(arena):
                    progress(f"Experiments on {corpus.name}", at, len(seeds))
                    enter(tables, figure, at, len(seeds))
        counts = {part: len(rows) for part, rows in vars(arena.parts).items()}
        counts |= {"victims": arena.victims.shape[0], "audited": min(size.audited, counts["test"] // 2)}
        about = {"name": corpus.name, "features": len(corpus.table.names), "rules": corpus.threat.source}
        data.append(about | {"rows": counts, "tables": tables})
    return opening(TITLE, seeds, size, DIFFERENCES, notes) | {"data": data}


def _figures(arena: Arena) -> Iterator[Figure]:
    transfers, test = Transfers(arena), arena.parts.test
    for name, target in arena.defenses.items():
        for metric, value in metrics(target, arena.X[test], arena.y[test] == 1, arena.seed).items():
            yield "clean", name, metric, value
        yield from transfers.figures(name, target)
        yield from query_figures(arena, name, target)
    yield from feature_figures(arena)
    yield from ranking_figures(arena)
