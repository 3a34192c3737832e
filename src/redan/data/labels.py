"""Which values of a label column mean malicious, which benign, and which leave a row out.

Values are compared after `fold`. A set of values is "plain" if it needs no word from the user.
"""

import difflib
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core.errors import InputError, listing, suggestion
from redan.data import roles
from redan.data.cells import to_text
from redan.data.values import MISSING

# A row's class. The negative ones leave it out, for these reasons.
MALICIOUS = 1
BENIGN = 0
UNLABELLED = -1
OTHER = -2
REASONS = {UNLABELLED: "unlabelled", OTHER: "label neither malicious nor benign"}

# Words that mean benign whatever stands beside them, so that every other value is an attack's name.
_BENIGN_WORD = re.compile(
    r"(benign|normal|goodware|legitimate)([\W_].*|traffic|ware)?|clean|legit"
    r"|no[nt]?[\W_]?(malicious|malware|attack|botnet|phishing)"
)
_MALICIOUS_WORD = re.compile(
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
# Values that say that a row has no label, once their punctuation is removed. The first is punctuation alone.
_NO_LABEL = re.compile(
    r"|na|nan|nat|null|nil|void|empty|blank|missing|background|unk|tb[acd]|todo|pending|nolabel|nodata"
    r"|(un|not|non)(known|labell?ed|classified|categori[sz]ed|defined|determined|decided|assigned|set"
    r"|specified|verified|reviewed|available|applicable|sure)"
)
# Placeholders that are some data sets' name for the benign class. They are never taken for attacks.
_BENIGN_OR_NO_LABEL = re.compile(r"none|nothing|undetected|-\d+")
# How much like "benign" or "normal" a word must be to count as a misspelling of it.
_MISSPELLING_CUTOFF = 0.8


@dataclass(frozen=True)
class Labels:
    """What the user says about the labels. Case and padding never matter.

    Args:
        column: The label column (`--label`).
        malicious: The values that mean malicious (`--malicious`).
        benign: The values that mean benign (`--benign`).
        family: The column that names each malicious row's family (`--family`).
    """

    column: str | None = None
    malicious: tuple[str, ...] = ()
    benign: tuple[str, ...] = ()
    family: str | None = None


AUTOMATIC = Labels()


def fold(value: object) -> str:
    """A label without its padding and case, or a number in one spelling."""
    text = unicodedata.normalize("NFKC", str(value)).strip().casefold()
    try:
        # Adding 0 turns -0 into 0.
        return f"{float(text) + 0.0:.15g}"
    except ValueError:
        return text


def classify(
    column: pl.Series,
    labels: Labels,
    source: str,
    *,
    group: Callable[[str], str] = str,
    attack_names: bool = False,
) -> tuple[NDArray[np.int8], str]:
    """Each row's class, and a sentence for the user that says how the labels were read.

    `group` maps a label to the wider one that it belongs to, unless the user names the label itself. With
    `attack_names`, any word but a benign one or a placeholder is known to name an attack.
    """
    if column.dtype.is_float():
        column = column.fill_nan(None)
    distinct = column.unique().sort()
    named = (*labels.malicious, *labels.benign)
    folded_names = set(map(fold, named))
    written = [text.strip() for text in to_text(distinct).fill_null("")]
    grouped = [text if fold(text) in folded_names else group(text) for text in written]
    # Each folded value with its first spelling, in sorted order.
    spellings = dict(sorted({fold(text): text for text in reversed(grouped)}.items()))
    where = f"{source}: the label column {column.name!r}"
    if roles.key(column.name) in roles.INVERTED_LABEL_NAMES and not named:
        raise InputError(
            f"{where} may mark the benign rows. Say which value is malicious with --malicious VALUE."
        )
    classes = _classes_of(spellings, labels, where, attack_names)
    if column.dtype == pl.Null:
        y = np.full(len(column), UNLABELLED, np.int8)
    else:
        codes = [classes[fold(text)] for text in grouped]
        y = column.replace_strict(distinct, codes, return_dtype=pl.Int8).to_numpy()

    parts = []
    for word, wanted in {"malicious": [MALICIOUS], "benign": [BENIGN], "left out": list(REASONS)}.items():
        if values := [spelling for value, spelling in spellings.items() if classes[value] in wanted]:
            parts.append(f"{word} {listing(values)}")
    note = f"Labels are in {column.name!r}: {'; '.join(parts)}."
    if absent := [value for value in named if fold(value) not in spellings]:
        note += f" No row has {listing(absent)}."
    return y, note


def plain_classes(values: list[str], attack_names: bool) -> dict[str, int] | None:
    """The class of each folded value, where they leave no doubt. `attack_names` is as in `classify`."""
    present = set(values)
    for benign, malicious in _PAIRS:
        if present <= {benign, malicious}:
            return {value: MALICIOUS if value == malicious else BENIGN for value in values}
    if present == {"-1", "1"}:
        return {"-1": BENIGN, "1": MALICIOUS}
    if present <= {"-1", "0", "1"}:
        return {value: int(value) for value in values}
    if any(map(_is_number, values)):
        return None
    unfamiliar = [
        value for value in values if not _is_benign_word(value) and not _MALICIOUS_WORD.search(value)
    ]
    # Beside "malicious", a third word is no attack's name; nor is a misspelt "benign".
    if unfamiliar and (present & {"malicious", "malware"} or any(map(_is_nearly_benign, unfamiliar))):
        return None
    if attack_names or not unfamiliar or any(map(_is_benign_word, values)):
        return {value: BENIGN if _is_benign_word(value) else MALICIOUS for value in values}
    return None


def is_plain(column: pl.Series) -> bool:
    """Whether a column's values read as labels with no help."""
    distinct = column.unique()
    if len(distinct) > roles.MAX_CATEGORIES:
        return False
    values = {fold(text) for text in to_text(distinct).fill_null("")}
    values -= set(_placeholders(values, Labels()))
    return bool(values) and plain_classes(list(values), attack_names=False) is not None


def _classes_of(spellings: dict[str, str], labels: Labels, where: str, attack_names: bool) -> dict[str, int]:
    """The class of each folded value: the user's word first, then placeholders, then what the rest imply."""
    malicious = set(map(fold, labels.malicious))
    benign = set(map(fold, labels.benign))
    if both := malicious & benign:
        raise InputError(f"{listing(both)} is given as both --malicious and --benign. Choose one.")
    classes = dict.fromkeys(_placeholders(spellings, labels), UNLABELLED)
    classes |= dict.fromkeys(malicious & spellings.keys(), MALICIOUS)
    classes |= dict.fromkeys(benign & spellings.keys(), BENIGN)
    rest = [value for value in spellings if value not in classes]
    if not rest:
        return classes
    plain = plain_classes(rest, attack_names)
    for given, wanted in ((labels.malicious, MALICIOUS), (labels.benign, BENIGN)):
        if given and wanted not in classes.values():
            _refuse_slip(given, wanted, rest, plain, spellings.values(), where)
    implied: dict[str, int] | None
    if malicious and benign:
        implied = dict.fromkeys(rest, OTHER)
    elif malicious:
        implied = _beside_malicious(rest)
    elif benign:
        implied = {value: BENIGN if _is_benign_word(value) else MALICIOUS for value in rest}
    else:
        implied = plain
    doubtful_words = [value for value in rest if _BENIGN_OR_NO_LABEL.fullmatch(value) and value != "-1"]
    if implied is None or any(implied[value] == MALICIOUS for value in doubtful_words):
        raise InputError(
            f"{where} holds {listing(spellings.values(), 10)}, and it is not plain which are malicious. "
            "Say so with --malicious VALUE and --benign VALUE."
        )
    return classes | implied


def _placeholders(values: Collection[str], labels: Labels) -> list[str]:
    """The folded values that stand for no label.

    `none` and `-1` may instead be the benign one of two classes. Beside a benign value, they are not.
    """
    sure = [value for value in values if _says_no_label(value)]
    rest = [value for value in values if value not in sure]
    doubtful = [value for value in rest if _BENIGN_OR_NO_LABEL.fullmatch(value)]
    # -1 and 1 are two classes, unless the user's benign value is neither.
    if set(rest) <= {"-1", "1"} and (not labels.benign or {"-1", "1"} & set(map(fold, labels.benign))):
        return sure
    if labels.benign or any(value == "0" or _is_benign_word(value) for value in rest):
        return [*sure, *doubtful]
    # As a third value, a negative number is no class.
    return [*sure, *filter(_is_number, doubtful)] if len(rest) > 2 else sure


def _says_no_label(value: str) -> bool:
    if _BENIGN_OR_NO_LABEL.fullmatch(value):
        return False
    return value in MISSING or _NO_LABEL.fullmatch(roles.key(value)) is not None


def _refuse_slip(
    given: tuple[str, ...],
    wanted: int,
    rest: list[str],
    plain: dict[str, int] | None,
    spellings: Collection[str],
    where: str,
) -> None:
    """No row has the values `given` for the class `wanted`. Only a file of the other class may lack them."""
    if plain:
        of_other_class = wanted not in plain.values()
    else:
        of_other_class = wanted == BENIGN and any(_is_benign_word(v) or v == "0" for v in map(fold, given))
    if of_other_class:
        return
    hint = suggestion(str(given[0]), spellings)
    # One unfamiliar value, and no likeness to the benign value given: a file of that one attack.
    if wanted == BENIGN and len(rest) == 1 and plain is None and not hint:
        return
    raise InputError(
        f"{where} never holds {listing(given)}, only {listing(spellings)}.{hint or ' Name one of those.'}"
    )


def _beside_malicious(values: list[str]) -> dict[str, int] | None:
    """The rest are benign, unless some are plainly so: then the others are attacks not asked for."""
    if benign := [value for value in values if _is_benign_word(value) or value == "0"]:
        return {value: BENIGN if value in benign else OTHER for value in values}
    if len(values) > 1 and any(map(_is_number, values)):
        return None
    return {value: OTHER if _MALICIOUS_WORD.search(value) else BENIGN for value in values}


def _is_benign_word(value: str) -> bool:
    return _BENIGN_WORD.fullmatch(value) is not None


def _is_nearly_benign(value: str) -> bool:
    return bool(difflib.get_close_matches(value, ("benign", "normal"), cutoff=_MISSPELLING_CUTOFF))


def _is_number(value: str) -> bool:
    return re.fullmatch(r"-?\d+(\.\d*)?", value) is not None
