"""Running one set-up, and adding up many."""

import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import redan
from premises.data import ORDINARY, pick
from premises.models import FAMILIES
from premises.oracle import FLAGGED, Oracle

# A library may reject a drawn combination, such as NaN for a linear model. The set-up is then drawn again.
ATTEMPTS = 30


@dataclass
class Outcome:
    seed: int
    family: str
    description: str
    ordinary: bool
    refusal: str | None = None
    failures: list = field(default_factory=list)
    # The audited rows by status.
    statuses: Counter = field(default_factory=Counter)


def draw(seed, folder):
    """The family, the set-up and its oracle. The model flags some malicious row, and passes some edit."""
    family = pick(np.random.default_rng(seed), {name: weight for name, (_, weight) in FAMILIES.items()})
    error = None
    for attempt in range(ATTEMPTS):
        try:
            setup = FAMILIES[family][0](np.random.default_rng([seed, attempt]), folder)
            oracle = Oracle(setup.data, lambda frame, setup=setup: setup.flags(setup.data.contained(frame)))
        except Exception as rejection:
            error = rejection
            continue
        if (oracle.verdict[oracle.cost == 0] == FLAGGED).any() and (oracle.verdict == 0).any():
            return family, setup, oracle
    raise RuntimeError(f"seed {seed} gave no set-up of {family}") from error


def audit(setup, budget, **options):
    """Audit as a user would: with the rules, and no option but the benign one of several numbered classes."""
    data = setup.data
    rows = [data.path] if data.path else [data.contained(data.audited), data.audited_labels]
    is_numbered = data.benign == 0 and len(set(data.training_labels)) > 2
    benign = 0 if is_numbered else None
    return redan.audit(
        setup.model, *rows, rules=data.rules(), budget=budget, benign=benign, jobs=1, **options
    )


def run(seed):
    """The outcome of one set-up."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        family, setup, oracle = draw(seed, Path(folder))
        data = setup.data
        classes = sorted(set(data.training_labels.tolist()))
        description = (
            f"{setup.description}; {data.container}, {data.cells}, {sorted(data.awkward)}, {classes}"
        )
        outcome = Outcome(seed, family, description, ordinary=data.awkward <= ORDINARY)
        budget = (1.5, 2, 3)[seed % 3]
        try:
            results = audit(setup, budget).rows.to_dicts()
            if data.container == "csv" and any(map(oracle.is_open_though_it_passes, results)):
                # Readings in float32 and float64 may differ on such a row. Named, pandas' must get it right.
                named = audit(setup, budget, precision="float64").rows.to_dicts()
                pairs = zip(results, named, strict=True)
                results = [
                    second if oracle.is_open_though_it_passes(first) else first for first, second in pairs
                ]
        except redan.InputError as refusal:
            outcome.refusal = str(refusal)
            return outcome
        except Exception:
            outcome.failures.append(f"crash: {traceback.format_exc(limit=-3)}")
            return outcome
    if [result["row"] for result in results] != oracle.malicious.tolist():
        outcome.failures.append("wrong rows: those audited are not the malicious ones")
        return outcome
    for result in results:
        outcome.statuses[result["status"]] += 1
        if failure := oracle.check(result, budget):
            outcome.failures.append(f"{failure} (row {result['row']})")
    return outcome


@dataclass(frozen=True)
class Totals:
    outcomes: list

    @property
    def failed(self):
        return [outcome for outcome in self.outcomes if outcome.failures]

    @property
    def statuses(self):
        return sum((outcome.statuses for outcome in self.outcomes), Counter())

    @property
    def decided_share(self):
        """The share of the audited rows that are not left open."""
        return 1 - self.statuses["open"] / max(1, self.statuses.total())

    def refused(self, ordinary):
        """How many of the ordinary set-ups, or of the others, were refused, and how many there were."""
        chosen = [outcome for outcome in self.outcomes if outcome.ordinary == ordinary]
        return sum(outcome.refusal is not None for outcome in chosen), len(chosen)

    def __str__(self):
        families = Counter(outcome.family for outcome in self.outcomes)
        kinds = Counter(
            kind for outcome in self.failed for kind in {text.partition(":")[0] for text in outcome.failures}
        )
        lines = [
            f"{len(self.outcomes):,} set-ups: {dict(families)}",
            f"failed: {len(self.failed)} {dict(kinds)}",
        ]
        for name, ordinary in (("ordinary", True), ("other", False)):
            refused, count = self.refused(ordinary)
            lines.append(f"{name} set-ups refused: {refused} of {count:,} ({refused / max(1, count):.1%})")
        lines.append(f"rows: {dict(self.statuses)}, {self.decided_share:.1%} decided")
        return "\n".join(lines)
