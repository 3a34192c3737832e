"""`redan reproduce adv-bot`: the paper's experiments on the flows at hand, its figures beside ours."""

from pathlib import Path
from typing import Any

from redan.core.progress import Progress
from redan.studies.adv_bot.experiments import SETTINGS, Size, Trial
from redan.studies.adv_bot.flows import Corpus, find_corpora
from redan.studies.adv_bot.paper import DIFFERENCES, TITLE
from redan.studies.adv_bot.view import document
from redan.studies.tables import enter, opening, seeds_from

__all__ = ["document", "run"]

SEEDS = 3
QUICK = Size(flows=600, attacked=60, audited=4)


def run(folder: Path, quick: bool, seed: int, jobs: int, progress: Progress) -> dict[str, Any]:
    """Every figure of every seed, as JSON. `quick` takes one seed, few flows and only botnets."""
    size, seeds = (QUICK, [seed]) if quick else (Size(), seeds_from(seed, SEEDS))
    corpora, notes = find_corpora(folder, size.flows * 4, progress)
    if quick:
        corpora = [corpus for corpus in corpora if corpus.botnet] or corpora[:1]
    data = []
    for number, corpus in enumerate(corpora):
        tables: dict[str, Any] = {}
        for at, own in enumerate(seeds):
            progress("Running the experiments", number * len(seeds) + at, len(corpora) * len(seeds))
            trial = Trial(corpus, size, own, jobs)
            for figure in trial.figures():
                enter(tables, figure, at, len(seeds))
        data.append(_described(corpus, trial) | {"tables": tables})
    return opening(TITLE, seeds, size, DIFFERENCES, notes) | {"settings": SETTINGS, "data": data}


def _described(corpus: Corpus, trial: Trial) -> dict[str, Any]:
    families = corpus.flows["family"].fill_null("benign").value_counts().sort("family")
    own = {"flows": dict(families.rows()), "flows_a_side": sum(map(len, trial.sides["attacker"]))}
    names = {"name": corpus.name, "layout": corpus.layout, "botnet": corpus.botnet}
    return names | own | {"attacked": len(trial.victims), "features": list(trial.victims.names)}
