"""Which of a model's classes are malicious, and the scores that follow from that.

A classifier with more than two classes has two kinds of score. By default a row is flagged when its *top
class*, the one that `predict` gives, is malicious. The score is then m / (m + b), or m - b, from the top
malicious and benign probabilities. A threshold of the user's applies instead to the total probability of the
malicious classes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from redan.core.arrays import Bools, Floats
from redan.core.errors import InputError, listing
from redan.data.labels import BENIGN, MALICIOUS, fold, plain_classes
from redan.models.detector import NotLowerable, Options
from redan.models.forms import DOUBLE, Argmax, Blend, Dense, Forest, Form, Layer, Linear, Link, Lowered, Step

# In `top_class_vote`, each class yields this much to the one before it. It is far more than the rounding of
# a mean, and far less than one vote, so that a search can tell which way a tied vote goes.
TIE_BREAK = 2.0**-30


def _text(label: object) -> str:
    return fold(label.decode(errors="replace") if isinstance(label, bytes) else label)


def _by_common_labels(labels: list[str]) -> Bools | None:
    """Which labels are malicious, if they are common ones such as 0 and 1, or `normal` and any others."""
    classes = plain_classes(labels, attack_names=False)
    if classes is None or set(classes.values()) != {BENIGN, MALICIOUS}:
        return None
    return np.array([classes[label] == MALICIOUS for label in labels])


def malicious_classes(labels: Iterable[object], options: Options) -> Bools:
    """For each of a model's classes, whether it is malicious. At least one is, and at least one is not.

    The options also describe the data, whose labels may be text where the model's are 0 and 1,
    so they apply only where they name a class.
    """
    labels = list(labels)
    if len(labels) < 2:
        raise InputError(f"The model knows one class only ({listing(labels)}). Fit it on both kinds of row.")
    malicious = _malicious_labels([_text(label) for label in labels], options)
    if malicious is None or malicious.all() or not malicious.any():
        raise InputError(
            f"Cannot tell which of the model's classes are malicious: it has {listing(labels, 20)}. "
            "Name the benign ones with --benign, or the malicious ones with --malicious."
        )
    return malicious


def _malicious_labels(labels: list[str], options: Options) -> Bools | None:
    """The malicious labels, or None where the options contradict each other or the labels."""
    named_malicious = np.isin(labels, [_text(label) for label in options.malicious])
    named_benign = np.isin(labels, [_text(label) for label in options.benign])
    recognised = _by_common_labels(labels)
    # Naming one attack does not make the others benign.
    only_attacks_named = recognised is not None and recognised[named_malicious].all()
    if not named_benign.any() and (only_attacks_named or not named_malicious.any()):
        return recognised
    if (named_benign & named_malicious).any():
        return None
    malicious = ~named_benign if named_benign.any() else named_malicious
    # Data labelled 1 and 2 names the 1 of a model that was fitted on 0 and 1, and means its 0.
    half_matched = options.malicious and options.benign and not (named_benign.any() and named_malicious.any())
    if half_matched and recognised is not None and (recognised != malicious).any():
        return None
    return malicious


def class_notes(labels: Iterable[object], malicious: Bools) -> tuple[str, ...]:
    """What to tell the user of the classes: nothing, where the second of two is the malicious one."""
    if malicious.tolist() == [False, True]:
        return ()
    benign = listing(label for label, counts in zip(labels, malicious, strict=True) if not counts)
    return (f"Every class of the model counts as malicious but {benign}.",)


def predicted_flags(predicted: ArrayLike, labels: Iterable[object], malicious: Bools) -> Bools:
    """Whether each label that a `predict` gave is one of the malicious `labels`."""
    return np.isin(np.ravel(predicted), np.array(list(labels))[malicious])


def follows_predict(options: Options) -> bool:
    """Whether the model's own `predict` decides, as opposed to a threshold from --threshold or --fpr."""
    return options.threshold is None and not options.calibrating


def malicious_share(probabilities: ArrayLike, malicious: Bools) -> Floats:
    """The total probability of the malicious classes, from one column of probabilities for each class."""
    return np.asarray(probabilities)[:, malicious].sum(axis=1, dtype=np.float64)


def top_class_gap(values: ArrayLike, malicious: Bools) -> Floats:
    """The best malicious class's logit less the best benign class's. Its threshold is 0."""
    values = np.asarray(values, np.float64)
    gap = values[:, malicious].max(axis=1) - values[:, ~malicious].max(axis=1)
    return match_verdicts(gap, malicious[values.argmax(axis=1)], 0.0)


def top_class_share(probabilities: ArrayLike, malicious: Bools) -> Floats:
    """The best malicious class's probability, as a share of that and the best benign class's.

    Its threshold is 0.5. After a softmax, it is the sigmoid of `top_class_gap`.
    """
    probabilities = np.asarray(probabilities, np.float64)
    top_malicious = probabilities[:, malicious].max(axis=1)
    top_benign = probabilities[:, ~malicious].max(axis=1)
    with np.errstate(invalid="ignore"):
        return match_verdicts(
            top_malicious / (top_malicious + top_benign), malicious[probabilities.argmax(axis=1)], 0.5
        )


def top_class_vote(shares: ArrayLike, malicious: Bools) -> Floats:
    """As `top_class_gap`, for shares of a vote, which often tie. See `TIE_BREAK`."""
    shares = np.asarray(shares, np.float64)
    gap = top_class_gap(shares - TIE_BREAK * np.arange(len(malicious)), malicious)
    return match_verdicts(gap, malicious[shares.argmax(axis=1)], 0.0)


def match_verdicts(scores: Floats, verdicts: Bools, threshold: float) -> Floats:
    """The scores, each moved onto the threshold or just above it where that is needed to give its verdict."""
    # Some libraries switch the processor to reading subnormal numbers as 0.
    just_above = max(np.nextafter(threshold, np.inf), threshold + np.finfo(np.float64).tiny)
    return np.where(verdicts, np.maximum(scores, just_above), np.minimum(scores, threshold))


def own_threshold(malicious: Bools, tie: float = 0.5) -> float | None:
    """The threshold of a `predict` that gives the first of two classes at `tie`; None for more classes."""
    if len(malicious) > 2:
        return None
    return tie if malicious[1] else float(np.nextafter(tie, -np.inf))


def lead_signs(malicious: Bools) -> list[list[Floats]]:
    """For each benign and each malicious class, a weight for every class: -1 and 1 for those two, else 0."""
    one_hot = np.eye(len(malicious))
    return [[leader - benign for leader in one_hot[malicious]] for benign in one_hot[~malicious]]


def lower_top_class(
    form_of: Callable[[Floats], Form], malicious: Bools, softmax_precision: float | None = None
) -> Lowered:
    """The lowered form of `top_class_gap`, or with the softmax's precision, of `top_class_share`.

    `form_of(signs)` gives the form of `logits @ signs`, with slack for the library's error in both logits.
    """
    groups = [_merge_linear([form_of(signs) for signs in group]) for group in lead_signs(malicious)]
    form: Form = Argmax(tuple(tuple(map(Lowered, group)) for group in groups))
    if len(groups) == len(groups[0]) == 1:
        form = groups[0][0]
    if softmax_precision is None:
        # The step changes nothing, but its error covers the nudge at a tie.
        return Lowered(form, Link((Step("affine"),)))
    return Lowered(form, Link((Step("sigmoid"),), _softmax_error(len(malicious), softmax_precision)))


def _merge_linear(forms: list[Form]) -> list[Form]:
    """Forms with the same maximum. Linear ones become the pieces of one, whose search is faster."""
    linear = [form for form in forms if isinstance(form, Linear) and form.centre is None]
    if len(linear) < len(forms):
        return forms
    layers = [form.layer for form in linear]
    pieces = Layer(
        weights=np.hstack([layer.weights for layer in layers]),
        bias=np.concatenate([layer.bias for layer in layers]),
        gross=np.hstack([layer.sizes for layer in layers]),
        gross_bias=np.concatenate([layer.bias_sizes for layer in layers]),
        roundings=max(layer.roundings for layer in layers),
    )
    return [Linear(pieces, max(form.precision for form in linear))]


def _softmax_error(terms: int, precision: float) -> float:
    """A bound on a softmax's relative error: a few roundings for each exponential, and some to spare."""
    return 4 * (terms + 8) * precision


def sole_benign(malicious: Bools) -> int:
    """The position of the benign class, which `softmax` needs to be the only one."""
    if np.count_nonzero(~malicious) != 1:
        raise NotLowerable("it has more than one benign class")
    return int(np.argmin(malicious))


def total_probability(
    form_of: Callable[[Floats], Form], malicious: Bools, precision: float = DOUBLE
) -> Lowered:
    """The lowered form of `malicious_share` after a softmax. The arguments are those of `lower_top_class`."""
    sole_benign(malicious)
    return softmax([form_of(signs) for signs in lead_signs(malicious)[0]], precision)


def softmax(differences: Sequence[Form], precision: float = DOUBLE) -> Lowered:
    """The total probability of the malicious classes, given each one's logit less the benign class's.

    Each form's slack must cover the library's error in both logits. `precision` is that of its softmax.
    """
    error = _softmax_error(len(differences), precision)
    if len(differences) == 1:
        return Lowered(differences[0], Link((Step("sigmoid"),), error))
    members = tuple(Lowered(form, Link((Step("exp"),))) for form in differences)
    return Lowered(Blend(members, np.ones(len(members))), Link((Step("odds"),), error))


def negate(form: Form) -> Form:
    """The form whose margin is minus this one's, for models whose first class is the malicious one."""

    def minus(layer: Layer) -> Layer:
        return replace(layer, weights=-layer.weights, bias=-layer.bias)

    if isinstance(form, Forest):
        return replace(form, value=-form.value, bias=-form.bias)
    if isinstance(form, Dense):
        return replace(form, layers=(*form.layers[:-1], minus(form.layers[-1])))
    if isinstance(form, Linear) and len(form.layer.bias) == 1:
        return replace(form, layer=minus(form.layer))
    raise NotLowerable("its margin falls as rows grow more malicious")
