"""Heuristics for a column's role, label or identifier, from its name and its cells.

Names are compared by `key`, so the sets below have no capitals, spaces or punctuation.
"""

import re
from functools import lru_cache

import polars as pl

from redan.data.cells import to_numbers

# These always mean a label.
LABEL_NAMES = frozenset(
    {"label", "labels", "class", "classlabel", "binarylabel", "truelabel", "groundtruth", "ytrue"}
    | {"ismalware", "ismalicious", "isattack", "isbotnet", "isphishing", "isanomaly"}
)
# These mean a label where their values are plain ones, such as 0 and 1.
POSSIBLE_LABEL_NAMES = frozenset(
    {"y", "target", "malware", "malicious", "attack", "verdict", "classification"}
)
# In these, 1 is likely to mean benign.
INVERTED_LABEL_NAMES = frozenset({"legitimate", "benign", "isbenign"})
# These describe a label further, and would give it away.
SECOND_LABEL_NAMES = INVERTED_LABEL_NAMES.union(
    {"detailedlabel", "detlabel", "sublabel", "subclass", "multilabel", "labelname", "classname", "avclass"}
    | {"family", "familyname", "malwarefamily", "malwaretype", "malwarecategory", "attemptedcategory"}
    | {"attackcat", "attackcategory", "attacktype", "attackname", "attacklabel", "subcat", "subcategory"}
    | {"vtdetection", "labelencoded", "encodedlabel"}
)
# These do so where they hold words.
POSSIBLE_SECOND_LABEL_NAMES = POSSIBLE_LABEL_NAMES | {"category", "cat", "type", "threat"}

# A text column with more values than this is an identifier, and so is one with more than a few that are
# mostly different.
MAX_CATEGORIES = 256
_FEW_CATEGORIES = 10
# The filled cells that a column is judged by, where its first ones will do.
HEAD_CELLS = 1000

_ENDPOINT = "(src|dst|source|dest|destination|orig|resp|s|d|l4src|l4dst|ipv[46]src|ipv[46]dst)"
_IDENTIFIER_NAME = re.compile(
    r"id|uid|uuid|guid|idx|index|level0|indexlevel\d|row|row(id|no|num|number|index)|unnamed\d*|serial(no|number)?|s[lr]?no"
    r"|(file|apk|app|sample)?(hash|md5|sha|sha1|sha256|sha512)|(file|apk|app|sample|pkg|package|host)?name"
    r"|file|filepath|path|apk|package|url|domain|host|ip|ipaddr(ess)?|mac|(flow|sample|app|record|pkseq)id"
    r"|ts|time|date|datetime|timestamp|(start|end|last|s|l)time|(first|last)seen|appeared|dexdate"
    rf"|{_ENDPOINT}(ip|addr|address|ipaddr|ipaddress|mac|port|host)|dsport|id(orig|resp)[hp]"
)
_IDENTIFIER_SUFFIX = re.compile(r"[ _.](id|uid|uuid|hash|timestamp)$", re.IGNORECASE)
_IDENTIFIER_CELL = (
    r"^\s*(?:[0-9a-fA-F]{32,128}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"  # hash, UUID
    r"|\d{1,3}(?:\.\d{1,3}){3}|[0-9a-fA-F]{0,4}(?::[0-9a-fA-F]{0,4}){2,7}"  # address, time of day
    r"|\d{1,4}[-/.]\d{1,2}[-/.]\d{4}.*|\d{4}[-/.]\d{1,2}[-/.]\d{1,2}.*|\d{1,2}/\d{1,2}/\d\d\b.*)\s*$"  # date
)
_PUNCTUATION = re.compile(r"[\W_]+")


@lru_cache(maxsize=2**17)
def key(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return _PUNCTUATION.sub("", name).casefold()


def names_label(name: str) -> bool:
    """Whether the name alone suggests a label of any sort."""
    folded = key(name)
    return folded in LABEL_NAMES or folded in POSSIBLE_LABEL_NAMES or folded in SECOND_LABEL_NAMES


def names_identifier(name: str) -> bool:
    """Whether the name alone suggests an identifier."""
    return bool(_IDENTIFIER_NAME.fullmatch(key(name)) or _IDENTIFIER_SUFFIX.search(name))


def names_label_or_identifier(name: str) -> bool:
    """Whether it suggests either. Readers keep such a column as it is written, even if it holds numbers."""
    return names_label(name) or names_identifier(name)


def is_identifier(column: pl.Series) -> bool:
    """Whether a column says which row this is, or where or when it was seen, rather than what it is like."""
    if column.dtype.is_temporal() or column.dtype in (pl.Binary, pl.Object) or column.dtype.is_nested():
        return True
    head = column.drop_nulls().head(HEAD_CELLS)
    if names_identifier(column.name):
        # Tables of API calls have 0/1 features called `time` and `index`.
        numbers, stray = to_numbers(head)
        is_binary = len(head) > 2 and not stray.any() and numbers.is_in([0.0, 1.0]).all()
        return not is_binary
    return column.dtype == pl.String and head.str.contains(_IDENTIFIER_CELL).sum() > len(head) / 2


def too_varied(distinct: int, rows: int) -> bool:
    """Whether a text column has too many values for each to be a feature."""
    return distinct > MAX_CATEGORIES or distinct > max(_FEW_CATEGORIES, rows / 2)
