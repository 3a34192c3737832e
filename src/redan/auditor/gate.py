"""Checks that the audited rows can support the rates that --fpr and a release gate ask for."""

from redan.core.errors import InputError
from redan.core.spool import Values
from redan.core.stats import fewest_benign, rank_at_fpr, wilson
from redan.core.text import percent
from redan.models.inputs import AlignedModel


def threshold_for_fpr(benign_scores: Values, fpr: float, source: str) -> float:
    """The lowest threshold that flags at most the share `fpr` of the benign rows, if they can measure it."""
    require_measurable(fpr, benign_scores.count, source)
    return benign_scores.ranked([rank_at_fpr(benign_scores.count, fpr)])[0]


def require_measurable(fpr: float, benign: int, source: str) -> None:
    """Refuse a false-positive rate that even the highest of `benign` scores would exceed on new rows."""
    if not benign:
        raise InputError(f"--fpr needs benign rows, and {source} has none. Add some, or give --threshold.")
    if benign < fewest_benign(fpr):
        raise InputError(
            f"A false-positive rate of {fpr:g} needs at least {fewest_benign(fpr):,} benign rows to measure "
            f"it on, and {source} has {benign:,}. Add benign rows, raise --fpr, or give --threshold."
        )


def require_gate_fpr_measurable(fpr: float, benign: int, source: str) -> None:
    """Refuse a --require-fpr that the benign rows are too few to measure."""
    if benign < (needed := fewest_benign(fpr) if fpr else 1):
        raise InputError(
            f"--require-fpr {fpr:g} needs at least {needed:,} benign rows to measure it on, and {source} "
            f"has {benign:,}. Add benign rows, or allow more."
        )


def training_data_note(aligned: AlignedModel, gated: bool) -> list[str]:
    """Say so if the table is the model's training data. A release gate is refused on it."""
    known = aligned.detector.training_rows
    overlap = known and known.overlap(aligned.table, aligned.source)
    if not overlap or not overlap.is_training_data:
        return []
    finding = (
        f"The model was trained on {percent(overlap.share)} of the distinct malicious rows of "
        f"{aligned.table.source}"
    )
    if gated:
        raise InputError(
            f"{finding}, so they cannot show that it meets a requirement. Audit rows that it never saw, "
            "such as those that --test-out writes."
        )
    return [f"{finding}. The figures hold for these rows, and new rows will do worse."]


def assured_share(proven: int, audited: int, malicious: int) -> float:
    """The proven share that a gate is held to: for a sample of the rows, the low end of its 95% interval."""
    return wilson(proven, audited)[0] if audited < malicious else proven / audited
