"""Putting Adv-Bot's filter in front of the user's own detector, and judging it on held-out flows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redan.attacks.adv_bot import AdvBot
from redan.auditor.binding import bind_rules
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.core.progress import Progress, silent
from redan.core.text import counted, percent
from redan.data import Table
from redan.defenses.flow_filter import FlowFilter, Fusion
from redan.models.detector import NotLowerable, Options
from redan.models.inputs import threshold_in_force
from redan.models.parity import checked
from redan.models.saved import Model
from redan.rules.choose import RulesSource
from redan.search.problem import Problem
from redan.training.splits import Split, split

# Malicious flows that the attack is run on, for training and for judging.
ATTACKED = 2_000


@dataclass(frozen=True)
class Filtered:
    model: Model
    split: Split
    # Held-out flows of each kind, and how many of them each part flags.
    totals: dict[str, int]
    flagged: dict[str, dict[str, int]]

    def lines(self) -> list[str]:
        """The held-out figures, for a terminal."""
        sizes = ", ".join(counted(total, f"{kind} flow") for kind, total in self.totals.items())
        lines = [f"{self.model.description}.", f"Flagged, of the held-out {sizes}:"]
        lines.append(" " * 28 + "".join(f"{kind:>13}" for kind in self.totals))
        for part, counts in self.flagged.items():
            shares = (percent(counts[kind], total) for kind, total in self.totals.items())
            lines.append(f"  {part:<26}" + "".join(f"{share:>13}" for share in shares))
        return lines


def add_filter(
    model: Any,
    table: Table,
    rules: RulesSource = None,
    fusion: Fusion = "weighted",
    settings: AuditSettings = AuditSettings(),  # noqa: B008
    options: Options = Options(),  # noqa: B008
    progress: Progress = silent,
) -> Filtered:
    """Run Adv-Bot against `model` on the training flows, and train the filter on what gets past it."""
    parts, rng = split(table, seed=settings.seed), np.random.default_rng(settings.seed)
    bound, _, threat = bind_rules(model, table, options, rules)
    detector, (known, unseen) = bound.detector, map(bound.table.take, (parts.train, parts.test))
    threshold = threshold_in_force(detector, settings.threshold)[0]
    try:
        lowered = checked(detector, unseen.X, detector.score(unseen.X), ~threat.frozen, settings.seed)
    except NotLowerable as reason:
        raise InputError(f"This model cannot be saved with a filter: {reason}. Use `redan train`.") from None
    attack = AdvBot(Problem(threat, detector.score, None, threshold, math.inf), known)

    def perturbed(rows: Table) -> Floats:
        return attack.flows(rows.X[rng.permutation(np.flatnonzero(rows.y == 1))[:ATTACKED]])[1]

    progress("Running Adv-Bot", 0, 1)
    rehearsed, sent = perturbed(known), perturbed(unseen)
    progress("Training the filter", 0, 1)
    plain = Model(lowered, known.names, threshold, detector.description)
    guard = FlowFilter.fit(plain, threat, known, rehearsed, settings.seed)
    whole = guard.pipeline(fusion)

    flows = {"perturbed": sent, "malicious": unseen.X[unseen.y == 1], "benign": unseen.X[unseen.y == 0]}
    judges = {f"filter: {name}": (part, 0.5) for name, part in guard.parts().items()}
    judges |= {"detector alone": (lowered, threshold), "filter and detector": (whole.lowered, 0.5)}
    flagged = {
        name: {kind: int((judge.score(X) > cut).sum()) for kind, X in flows.items()}
        for name, (judge, cut) in judges.items()
    }
    # The rules' actions are columns of the audit, not of the data.
    width = len(threat.names) - threat.actions
    source = np.append(np.arange(width), np.full(threat.actions, -1))
    names = threat.names[:width] if known.named else None
    saved = replace(whole, lowered=whole.lowered.remap(source, width), names=names)
    return Filtered(saved, parts, {kind: X.shape[0] for kind, X in flows.items()}, flagged)
