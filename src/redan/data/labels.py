"""Which values of a label column are malicious."""

import difflib
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.errors import InputError, listing, suggestion
from redan.data import roles
from redan.data.cells import MISSING, to_text

MALICIOUS, BENIGN, UNLABELLED, OTHER = 1, 0, -1, -2
REASONS = {UNLABELLED: "unlabelled", OTHER: "label neither malicious nor benign"}

# Words that mean benign whatever stands beside them, so that every other value is an attack's name.
_BENIGN = re.compile(
    r"(benign|normal|goodware|legitimate)([\W_].*|traffic|ware)?|clean|legit"
    r"|no[nt]?[\W_]?(malicious|malware|attack|botnet|phishing)"
)
_MALICIOUS = re.compile(
    r"(?<![a-z])(malicious|malware|attacks?|anomaly|anomalous|abnormal|bot|botnet|d?dos|(port ?)?scan"
    r"|phishing|brute ?force|patator|injection|infilte?ration|heartbleed|ransomware|trojan|adware|spyware"
    r"|virus)(?![a-z])"
)
# Benign and malicious values that are plain only as a pair.
_PAIRS = (
    ("0", "1"),
    ("b", "s"),
    ("b", "m"),
    ("false", "true"),
    ("no", "yes"),
    ("good", "bad"),
    ("ham", "spam"),
)
_UNLABELLED = {*MISSING, "background", "unknown", "unlabelled", "unlabeled"} - {"none"}


@dataclass(frozen=True)
class Labels:
    """The user's word on labels: `--label`, `--malicious`, `--benign` and `--family`."""

    column: str | None = None
    malicious: tuple[str, ...] = ()
    benign: tuple[str, ...] = ()
    family: str | None = None


AUTOMATIC = Labels()


def fold(value: object) -> str:
    """A label without its padding and case; a number in one spelling."""
    text = unicodedata.normalize("NFKC", str(value)).strip().casefold()
    try:
        return f"{float(text) + 0.0:.15g}"
    except ValueError:
        return text


def classify(
    column: pl.Series,
    labels: Labels,
    source: str,
    *,
    family: Callable[[str], str] = str,
    attack_names: bool = False,
) -> tuple[NDArray[np.int8], str]:
    """Each row's class, or the reason it has none, and a sentence that says how they were read.

    `family` maps a label to the class that it belongs to. With `attack_names`, any word but a
    benign one is known to name an attack.
    """
    distinct = column.unique().sort()
    if distinct.dtype.is_float():
        column = column.fill_nan(None)
        distinct = column.unique().sort()
    named = {fold(value) for value in (*labels.malicious, *labels.benign)}
    written = [text.strip() for text in to_text(distinct).fill_null("")]
    shown = [text if fold(text) in named else family(text) for text in written]
    spelling = {fold(text): text for text in reversed(shown)}
    where = f"{source}: the label column {column.name!r}"
    if roles.key(column.name) in roles.INVERTED and not named:
        raise InputError(
            f"{where} may mark the benign rows. Say which value is malicious with --malicious VALUE."
        )
    classes = _decide(dict(sorted(spelling.items())), labels, where, attack_names)
    codes = [classes[fold(text)] for text in shown]
    if column.dtype == pl.Null:
        y = np.full(len(column), UNLABELLED, np.int8)
    else:
        y = column.replace_strict(distinct, codes, return_dtype=pl.Int8).to_numpy()
    groups = {"malicious": (MALICIOUS,), "benign": (BENIGN,), "left out": tuple(REASONS)}
    told = [
        f"{word} {listing(values)}"
        for word, wanted in groups.items()
        if (values := [spelling[value] for value in sorted(classes) if classes[value] in wanted])
    ]
    absent = [value for value in (*labels.malicious, *labels.benign) if fold(value) not in spelling]
    missing = f" No row has {listing(absent)}." if absent else ""
    return y, f"Labels are in {column.name!r}: {'; '.join(told)}.{missing}"


def _decide(spelling: dict[str, str], labels: Labels, where: str, attack_names: bool) -> dict[str, int]:
    malicious, benign = set(map(fold, labels.malicious)), set(map(fold, labels.benign))
    if malicious & benign:
        raise InputError(
            f"{listing(malicious & benign)} is given as both --malicious and --benign. Choose one."
        )
    classes = {value: UNLABELLED for value in spelling if value in _UNLABELLED}
    classes |= {value: MALICIOUS for value in spelling if value in malicious}
    classes |= {value: BENIGN for value in spelling if value in benign}
    rest = [value for value in spelling if value not in classes]
    if not rest:
        return classes
    plain = plain_classes(rest, attack_names)
    for given, wanted in ((labels.malicious, MALICIOUS), (labels.benign, BENIGN)):
        # A file of one class may lack the values named for the other; anything else is a slip.
        sure = wanted == BENIGN and any(value == "0" or _BENIGN.fullmatch(value) for value in benign)
        if given and wanted not in classes.values() and (wanted in plain.values() if plain else not sure):
            hint = suggestion(str(given[0]), spelling.values())
            if hint or len(rest) > 1 or wanted == MALICIOUS or plain is not None:
                raise InputError(
                    f"{where} never holds {listing(given)}, only {listing(spelling.values())}."
                    + (hint or " Name one of those.")
                )
    if "-1" in rest and len(spelling.keys() - _UNLABELLED) > 2 and not (malicious and benign):
        rest.remove("-1")
        classes["-1"] = UNLABELLED
        plain = plain_classes(rest, attack_names)
    if malicious and benign:
        found: dict[str, int] | None = dict.fromkeys(rest, OTHER)
    elif malicious:
        found = _beside_malicious(rest)
    elif benign:
        found = {value: BENIGN if _BENIGN.fullmatch(value) else MALICIOUS for value in rest}
    else:
        found = plain
    if found is None:
        raise InputError(
            f"{where} holds {listing(spelling.values(), 10)}, and it is not plain which are malicious. "
            "Say so with --malicious VALUE and --benign VALUE."
        )
    return classes | found


def plain_classes(values: list[str], attack_names: bool) -> dict[str, int] | None:
    """The classes, where the values leave no doubt."""
    present = set(values)
    for benign, malicious in _PAIRS:
        if present <= {benign, malicious}:
            return {value: int(value == malicious) for value in values}
    if present == {"-1", "1"}:
        return {"-1": BENIGN, "1": MALICIOUS}
    if present <= {"-1", "0", "1"}:
        return {value: int(value) for value in values}
    if any(map(_is_number, values)):
        return None
    strange = [value for value in values if not _BENIGN.fullmatch(value) and not _MALICIOUS.search(value)]
    # Beside "malicious", a third word is no attack's name; nor is a misspelt "benign".
    if strange and (present & {"malicious", "malware"} or any(map(_nearly_benign, strange))):
        return None
    if attack_names or any(map(_BENIGN.fullmatch, values)) or all(map(_MALICIOUS.search, values)):
        return {value: BENIGN if _BENIGN.fullmatch(value) else MALICIOUS for value in values}
    return None


def _nearly_benign(value: str) -> bool:
    return bool(difflib.get_close_matches(value, ("benign", "normal"), cutoff=0.8))


def _beside_malicious(values: list[str]) -> dict[str, int] | None:
    """The rest are benign, unless some are plainly so: then the others are attacks not asked for."""
    benign = [value for value in values if _BENIGN.fullmatch(value) or value == "0"]
    if benign:
        return {value: BENIGN if value in benign else OTHER for value in values}
    if len(values) > 1 and any(map(_is_number, values)):
        return None
    return {value: OTHER if _MALICIOUS.search(value) else BENIGN for value in values}


def _is_number(value: str) -> bool:
    return value.lstrip("-")[:1].isdigit() and value.lstrip("-").replace(".", "", 1).isdigit()


def is_plain(column: pl.Series) -> bool:
    """Whether a column's values read as labels with no help."""
    distinct = column.unique()
    if len(distinct) > roles.MOST_VALUES:
        return False
    values = {fold(text) for text in to_text(distinct).fill_null("")} - _UNLABELLED
    return bool(values) and plain_classes(list(values), False) is not None
