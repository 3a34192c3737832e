"""The plain model that hardening is compared with, and its floor under each family's detection."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.core.errors import InputError
from redan.core.stats import threshold_at_fpr
from redan.core.text import plural
from redan.defenses.attacker import margins
from redan.defenses.choice import Candidate, threshold_for, trial_of
from redan.defenses.columns import HardeningColumns
from redan.defenses.like import TrainingRecipe, recipe_of
from redan.defenses.record import MAX_FAMILY_LOSS, PROTECTED_ROWS
from redan.defenses.task import FPR_MULTIPLES, Task
from redan.models.detector import Detector
from redan.models.forms import Lowered
from redan.models.saved import Model
from redan.training import fit as training
from redan.training.kinds import kind_named
from redan.training.splits import labels_of

# The user's model is judged itself if it surely never saw this share of the held-out malicious rows.
MIN_UNSEEN_SHARE = 0.25
# New rows lose more than known ones do, so a family is helped once it loses this much in a small fit.
TOLERATED_LOSS = 0.6 * MAX_FAMILY_LOSS
# Each of the rounds multiplies the weight of detecting such a family by this.
EMPHASIS = 4
EMPHASIS_ROUNDS = 3


@dataclass(frozen=True)
class Baseline:
    """What stands for "before"."""

    detector: Detector
    threshold: float
    # The held-out rows, with their repeats, less any that it is known to have been fitted on.
    unseen: Ints
    # What a reader must know about it first.
    caveat: str | None


def baseline(task: Task, columns: HardeningColumns, like: object, held: Ints) -> Baseline:
    """The user's model `like` if it can be judged on the rows `held`, and otherwise a stand-in."""
    detector, caveat = columns.users_model, None
    fitting, calibration = task.reserved
    if detector is None:
        detector = plain_model(task.take(fitting), TrainingRecipe()).detector()
        caveat = (
            '"Before" is a stand-in, trained here on the same rows. To compare with your model, add --like.'
        )
    elif detector.training_rows is None:
        caveat = (
            "Redan cannot know which rows your model was fitted on. If it saw the held-out ones, "
            '"before" flatters it. Give rows that it never saw with --test.'
        )
    else:
        malicious = held[labels_of(columns.table)[held] == 1]
        seen = detector.training_rows.may_hold(columns.table.take(malicious), columns.users_inputs)
        if 1 - seen.mean() < MIN_UNSEEN_SHARE:
            detector = plain_model(
                task.take(fitting), recipe_of(like, detector, task.table.zero_one)
            ).detector()
            caveat = (
                'Your model may have been fitted on most of the held-out rows, so "before" is a stand-in, '
                "trained here without them. To judge yours, give rows that it never saw with --test."
            )
        elif seen.any():
            held = np.setdiff1d(held, malicious[seen])
            caveat = (
                f"Both models are judged without {plural(int(seen.sum()), 'held-out malicious row')} that "
                "yours may have been fitted on. Redan cannot know which benign rows it saw."
            )
    # Its threshold is set as the hardened model's is. A moving target keeps its own.
    threshold = 0.5
    if not detector.session:
        threshold = threshold_for(
            task, calibration, detector.score(task.table.X[calibration]), detector.score
        )
    return Baseline(detector, threshold, held, caveat)


def plain_model(task: Task, recipe: TrainingRecipe) -> Model:
    """An ordinary detector of the rows as they occur: by the recipe, or else XGBoost or a random forest."""
    kind, settings = recipe.kind or "xgboost", recipe.settings if recipe.kind else {}
    try:
        kind_named(kind)
    except InputError:
        kind, settings = "forest", {}
    return training.fit(task.visible_table, kind, settings, seed=task.seed, weights=task.occurrences)


def family_emphasis(
    task: Task, chosen: Candidate, sizes: Mapping[str, int], first_fit: Lowered | None
) -> dict[str, float]:
    """`Task.emphasis` under which small fits detect each large family about as well as a plain model does.

    `sizes` are the families' rows. `first_fit` is the small fit without any, if there has been one.
    """
    if task.traffic is None or not chosen.method.takes_emphasis or max(sizes.values()) < PROTECTED_ROWS:
        return {}
    traffic, y = task.traffic, labels_of(task.table)
    small, validation = trial_of(task)
    protected = np.array([sizes[name] >= PROTECTED_ROWS for name in traffic.families])
    unseen = np.isin(np.arange(len(y)), validation)
    # Rows count if they are new, or as often as they repeat: it is no evidence that a fitted row is caught.
    counted = np.where(unseen, 1, traffic.repeated)

    def detected(lowered: Lowered) -> Floats:
        scores = margins(lowered, task.table.X)
        rates = np.minimum(task.fpr * FPR_MULTIPLES, 0.99)
        flagged = np.mean(
            [scores > threshold_at_fpr(scores[unseen & (y == 0)], rate) for rate in rates], axis=0
        )
        return np.array([traffic.family_shares(flagged, part) for part in (counted, unseen)])

    emphasis: dict[str, float] = {}
    floor = detected(plain_model(small, TrainingRecipe()).lowered) - TOLERATED_LOSS
    for done in range(EMPHASIS_ROUNDS):
        task.progress("Checking each family", done, EMPHASIS_ROUNDS)
        if done or first_fit is None:
            first_fit = chosen.method.fit(replace(small, emphasis=emphasis), **chosen.settings).lowered
        short = np.flatnonzero(protected & (detected(first_fit) < floor).any(axis=0))
        if not len(short):
            break
        emphasis |= {
            name: EMPHASIS * emphasis.get(name, 1) for name in (traffic.families[at] for at in short)
        }
    return emphasis
