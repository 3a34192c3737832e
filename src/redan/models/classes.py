"""Which of a model's classes count as flagged, and the score that follows from that."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.core.errors import InputError, listing
from redan.data.labels import BENIGN, MALICIOUS, fold, plain_classes
from redan.models.detector import NotLowerable, Options
from redan.models.forms import DOUBLE, Blend, Dense, Forest, Form, Layer, Linear, Link, Lowered, Step


def _text(label: Any) -> str:
    return fold(label.decode(errors="replace") if isinstance(label, bytes) else label)


def _plain(texts: list[str]) -> Bools | None:
    classes = plain_classes(texts, attack_names=False)
    if classes is None or set(classes.values()) != {BENIGN, MALICIOUS}:
        return None
    return np.array([classes[text] == MALICIOUS for text in texts])


def malicious_classes(labels: Iterable[Any], options: Options) -> Bools:
    """For each of a model's classes, whether it counts as flagged. Some do and some do not.

    The options also describe the data, whose labels may be text where the model's are 0 and 1,
    so they apply only where they name a class.
    """
    labels = list(labels)
    texts = [_text(label) for label in labels]
    if len(texts) < 2:
        raise InputError(f"The model knows one class only ({listing(labels)}). Fit it on both kinds of row.")
    malicious, benign = (
        np.isin(texts, [_text(label) for label in named]) for named in (options.malicious, options.benign)
    )
    flagged = plain = _plain(texts)
    # Naming one attack does not make the others benign.
    among_attacks = plain is not None and plain[malicious].all()
    if benign.any() or (malicious.any() and not among_attacks):
        flagged = ~benign if benign.any() else malicious
        # Data labelled 1 and 2 names the 1 of a model that was fitted on 0 and 1, and means its 0.
        partial = options.malicious and options.benign and not (benign.any() and malicious.any())
        if (benign & malicious).any() or (partial and plain is not None and (plain != flagged).any()):
            flagged = None
    if flagged is None or flagged.all() or not flagged.any():
        raise InputError(
            f"Cannot tell which of the model's classes are malicious: it has {listing(labels, 20)}. "
            "Name the benign ones with --benign, or the malicious ones with --malicious."
        )
    return flagged


def class_notes(labels: Iterable[Any], flagged: Bools) -> tuple[str, ...]:
    """What to tell the user of the classes: nothing, where the second of two is the malicious one."""
    if flagged.tolist() == [False, True]:
        return ()
    benign = listing(label for label, bad in zip(labels, flagged, strict=True) if not bad)
    return (f"The model's score covers every class but {benign}.",)


def flagged_share(probabilities: Any, flagged: Bools) -> Floats:
    """The score, from one column of probabilities a class."""
    return np.asarray(probabilities)[:, flagged].sum(axis=1, dtype=np.float64)


def own_threshold(flagged: Bools, tie: float = 0.5) -> float | None:
    """The threshold of a `predict` that gives the first of two classes at `tie`; None for more classes."""
    if len(flagged) > 2:
        return None
    return tie if flagged[1] else float(np.nextafter(tie, -np.inf))


def sole_benign(flagged: Bools) -> int:
    """The position of the benign class, which `softmax` needs to be the only one."""
    if np.count_nonzero(~flagged) != 1:
        raise NotLowerable("it has more than one benign class")
    return int(np.argmin(flagged))


def softmax(differences: Sequence[Form], precision: float = DOUBLE) -> Lowered:
    """The total probability of the malicious classes, given each one's logit less the benign class's.

    Each form's slack must cover the library's error in both logits. `precision` is that of its softmax.
    """
    error = 4 * (len(differences) + 8) * precision
    if len(differences) == 1:
        return Lowered(differences[0], Link((Step("sigmoid"),), error))
    members = tuple(Lowered(form, Link((Step("exp"),))) for form in differences)
    return Lowered(Blend(members, np.ones(len(members))), Link((Step("odds"),), error))


def negated(form: Form) -> Form:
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
