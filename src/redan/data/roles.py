"""Which columns are labels or identifiers, judged by name and by content."""

import re
from functools import lru_cache

import polars as pl

from redan.data.cells import to_numbers

# Names are compared by `key`. These always mean a label;
LABELS = frozenset(
    {"label", "labels", "class", "classlabel", "binarylabel", "truelabel", "groundtruth", "ytrue"}
    | {"ismalware", "ismalicious", "isattack", "isbotnet", "isphishing", "isanomaly"}
)
# these do where their values are plain labels;
MAYBE_LABELS = frozenset({"y", "target", "malware", "malicious", "attack", "verdict", "classification"})
# in these, 1 is likely to mean benign;
INVERTED = frozenset({"legitimate", "benign", "isbenign"})
# these describe a label further, and would give it away;
SECOND_LABELS = INVERTED.union(
    {"detailedlabel", "detlabel", "sublabel", "subclass", "multilabel", "labelname", "classname", "avclass"}
    | {"family", "familyname", "malwarefamily", "malwaretype", "malwarecategory", "attemptedcategory"}
    | {"attackcat", "attackcategory", "attacktype", "attackname", "attacklabel", "subcat", "subcategory"}
    | {"vtdetection", "labelencoded", "encodedlabel"}
)
# and these do so where they hold text.
MAYBE_SECOND_LABELS = MAYBE_LABELS | {"category", "cat", "type", "threat"}

_ENDS = "(src|dst|source|dest|destination|orig|resp|s|d|l4src|l4dst|ipv[46]src|ipv[46]dst)"
_IDENTIFIER = re.compile(
    r"id|uid|uuid|guid|idx|index|level0|row|row(id|no|num|number|index)|unnamed\d*|serial(no|number)?|s[lr]?no"
    r"|(file|apk|app|sample)?(hash|md5|sha|sha1|sha256|sha512)|(file|apk|app|sample|pkg|package|host)?name"
    r"|file|filepath|path|apk|package|url|domain|host|ip|ipaddr(ess)?|mac|(flow|sample|app|record|pkseq)id"
    r"|ts|time|date|datetime|timestamp|(start|end|last|s|l)time|(first|last)seen|appeared|dexdate"
    rf"|{_ENDS}(ip|addr|address|ipaddr|ipaddress|mac|port|host)|dsport|id(orig|resp)[hp]"
)
_ID_SUFFIX = re.compile(r"[ _.](id|uid|uuid|hash|timestamp)$", re.IGNORECASE)
_IDENTIFYING_TEXT = (
    r"^\s*(?:[0-9a-fA-F]{32,128}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"  # hash, UUID
    r"|\d{1,3}(?:\.\d{1,3}){3}|[0-9a-fA-F]{0,4}(?::[0-9a-fA-F]{0,4}){2,7}"  # address, time of day
    r"|\d{1,4}[-/.]\d{1,2}[-/.]\d{4}.*|\d{4}[-/.]\d{1,2}[-/.]\d{1,2}.*|\d{1,2}/\d{1,2}/\d\d\b.*)\s*$"  # date
)
_PUNCTUATION = re.compile(r"[\W_]+")
MOST_VALUES = 256
# The filled cells that a column is judged by, where its first ones will do.
HEAD = 1000


@lru_cache(maxsize=2**17)
def key(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return _PUNCTUATION.sub("", name).casefold()


def names_label(name: str) -> bool:
    """Whether the name alone suggests a label of any sort."""
    folded = key(name)
    return folded in LABELS or folded in MAYBE_LABELS or folded in SECOND_LABELS


def names_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(key(name)) or _ID_SUFFIX.search(name))


def is_identifier(column: pl.Series) -> bool:
    """Whether a column says which row this is, or where or when it was seen, rather than what it is like."""
    if column.dtype.is_temporal() or column.dtype in (pl.Binary, pl.Object) or column.dtype.is_nested():
        return True
    head = column.drop_nulls().head(HEAD)
    if names_identifier(column.name):
        # Tables of API calls have 0/1 features called `time` and `index`.
        numbers, bad = to_numbers(head)
        flag = len(head) > 2 and not bad.any() and numbers.is_in([0.0, 1.0]).all()
        return not flag
    return column.dtype == pl.String and 2 * head.str.contains(_IDENTIFYING_TEXT).sum() > len(head)


def too_varied(distinct: int, rows: int) -> bool:
    """Whether a text column has too many values for each to be a feature."""
    return distinct > MOST_VALUES or (distinct > 10 and 2 * distinct > rows)
