"""Putting Adv-Bot's filter in front of the user's own detector, and judging it on held-out flows."""

import math
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from redan.attacks.adv_bot import AdvBot
from redan.auditor.binding import bind_rules
from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.core.progress import Progress, no_progress
from redan.core.text import percent, plural
from redan.data import Table
from redan.defenses.flow_filter import FlowFilter, Fusion
from redan.models.detector import NotLowerable, Options
from redan.models.inputs import require_agreement
from redan.models.missing import as_trained
from redan.models.parity import checked_form
from redan.models.saved import Model
from redan.report.displayable import Displayable
from redan.report.document import ColumnLayout, Document, TextTable
from redan.rules.choose import RulesSource
from redan.search.problem import Problem
from redan.training.splits import Split, split

# The most malicious flows that the attack is run on, for training and for judging.
ATTACKED_FLOWS = 2_000
# A part's name, then its share of each of the three kinds of flow.
_LAYOUT = [ColumnLayout(width=26), *[ColumnLayout(gap=0, width=13, right=True)] * 3]


@dataclass(frozen=True, repr=False)
class Filtered(Displayable):
    """A detector with a filter in front of it, and how the two did on held-out flows."""

    model: Model
    split: Split
    # Held-out flows of each kind, and how many of them each part flags.
    totals: dict[str, int]
    flagged: dict[str, dict[str, int]]
    # Sentences for the user about the data and the split.
    notes: tuple[str, ...]

    def document(self) -> Document:
        sizes = ", ".join(plural(total, f"{kind} flow") for kind, total in self.totals.items())
        rows = [
            [part, *(percent(counts[kind], total) for kind, total in self.totals.items())]
            for part, counts in self.flagged.items()
        ]
        table = TextTable(["", *self.totals], rows, f"Flagged, of the held-out {sizes}:", layout=_LAYOUT)
        verdict = f"{self.model.description}."
        return Document("Flow filter", verdict, [table, *self.notes], terminal=[[verdict, table]])


def add_filter(
    model: object,
    table: Table,
    rules: RulesSource = None,
    fusion: Fusion = "weighted",
    *,
    options: Options = Options(),  # noqa: B008
    seed: int = 0,
    progress: Progress = no_progress,
) -> Filtered:
    """Run Adv-Bot against `model` on the training flows, and train the filter on what gets past it."""
    if fusion not in get_args(Fusion):
        raise InputError(f"--fusion is {fusion!r}. Give 'weighted' or 'dempster-shafer'.")
    aligned, _, threat = bind_rules(model, table, options, rules)
    require_agreement(aligned, aligned.ambiguities)
    detector, threshold = aligned.detector, aligned.threshold
    # The pair is one of Redan's own models, so the detector within it gets its cells as those do.
    flows = as_trained(aligned.table)
    parts = split(flows, seed=seed)
    known, unseen = flows.take(parts.train), flows.take(parts.test)
    try:
        lowered = checked_form(detector, unseen.X, detector.score(unseen.X), ~threat.frozen, seed)
    except NotLowerable as reason:
        raise InputError(f"This model cannot be saved with a filter: {reason}. Use `redan train`.") from None

    rng = np.random.default_rng(seed)
    attack = AdvBot(Problem(threat, detector.score, None, threshold, math.inf), known)

    def perturbed(rows: Table) -> Floats:
        return attack.flows(rows.X[rng.permutation(np.flatnonzero(rows.y == 1))[:ATTACKED_FLOWS]])[1]

    progress("Running Adv-Bot", 0, 1)
    known_evasions = perturbed(known)
    unseen_evasions = perturbed(unseen)
    progress("Training the filter", 0, 1)
    plain = Model(lowered, known.names, threshold, detector.description)
    flow_filter = FlowFilter.fit(plain, threat, known, known_evasions, seed)
    pair = flow_filter.pipeline(fusion)

    held_out = {
        "perturbed": unseen_evasions,
        "malicious": unseen.X[unseen.y == 1],
        "benign": unseen.X[unseen.y == 0],
    }
    judged = {f"filter: {name}": (part, 0.5) for name, part in flow_filter.parts().items()}
    judged |= {"detector alone": (lowered, threshold), "filter and detector": (pair.lowered, 0.5)}
    flagged = {
        name: {kind: int((part.score(X) > cut).sum()) for kind, X in held_out.items()}
        for name, (part, cut) in judged.items()
    }

    # The rules' actions are columns of the audit, not of the data.
    inputs = np.arange(len(threat.names) - threat.actions)
    source = np.append(inputs, np.full(threat.actions, -1))
    names = threat.names[: len(inputs)] if known.named else None
    saved = replace(pair, lowered=pair.lowered.remap(source, len(inputs)), names=names)
    # Rows that the detector within was fitted on are training rows of the pair too.
    sketch = detector.training_rows
    saw_all = sketch is not None and sketch.overlap(unseen, aligned.source).is_training_data
    return Filtered(
        model=saved.fitted_on(flows if saw_all else known, inputs),
        split=parts,
        totals={kind: X.shape[0] for kind, X in held_out.items()},
        flagged=flagged,
        notes=(
            *parts.notes,
            "They are held out from the filter; the detector may have been trained on them.",
        ),
    )
