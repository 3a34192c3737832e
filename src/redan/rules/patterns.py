"""Expanding column ranges, sums and group formulas into rules that name each column.

A pattern is a shell pattern (`perm_*`) or a range (`first..last`). In a formula it stands in backticks, for a
list of columns. Lists pair up member by member, as arrays do in NumPy, and `sum` adds one up.
"""

import fnmatch
import glob
import re
from collections.abc import Sequence

from redan.core import limits
from redan.core.errors import InputError, suggestion
from redan.rules.expressions import quote_name
from redan.rules.schema import Action, Rules, Selector

_RANGE = re.compile(r"(.+?) *\.\. *(.+)", re.DOTALL)
_NUMBERED_RANGE = re.compile(r"(.*?)(\d{1,9})(\D*?) *\.\. *\1(\d{1,9})\3")
_QUOTED = re.compile(r"`([^`]*)`")
_OPERAND = re.compile(r"\w+|`[^`]*`")
_TOKEN = re.compile(r"(`[^`]*`|\bsum\s*\(|[(),])")
# Python's parser nests a chain of additions, and overflows its stack on a few thousand.
_LONGEST_CHAIN = 500


def expanded(rules: Rules, columns: Sequence[str]) -> Rules:
    """The same rules with every range, sum and group written out, for a table with these features."""
    actions = [each for action in rules.actions for each in _actions(action)]
    expander = _Expander(columns, [action.name for action in actions])
    for key, text in rules.terms.items():
        expander.terms |= expander.formulas(_numbered(key) or [key], text)
    derived: dict[str, str] = {}
    for key, text in rules.derived.items():
        derived |= expander.formulas(expander.members(key) or [key], text)
    parts = {
        "features": [expander.selector(entry) for entry in rules.features],
        "one_hot": [expander.selector(group) for group in rules.one_hot],
        "constraints": [each for text in rules.constraints for each in expander.each(expander.summed(text))],
        "actions": actions,
        "terms": expander.terms,
        "derived": derived,
    }
    return rules.model_copy(update={key: part for key, part in parts.items() if part})


def range_members(pattern: str, names: Sequence[str]) -> list[str]:
    """The names from one end of a range to the other: by number if the ends differ only in one."""
    ends = _RANGE.fullmatch(pattern)
    if not ends or ends[1] not in names or ends[2] not in names:
        return []
    if numbered := _numbered(pattern):
        present = set(names)
        return [name for name in numbered if name in present]
    return list(names[names.index(ends[1]) : names.index(ends[2]) + 1])


def _numbered(pattern: str) -> list[str]:
    """f0, f1 and f2 for `f0..f2`. Empty if the pattern is no such range."""
    if not (parts := _NUMBERED_RANGE.fullmatch(pattern)):
        return []
    prefix, first, suffix, last = parts.groups()
    limits.COLUMNS.check(int(last) - int(first), f"the range {pattern!r}")
    return [f"{prefix}{number:0{len(first)}}{suffix}" for number in range(int(first), int(last) + 1)]


def _actions(action: Action) -> list[Action]:
    """One action for each name in a numbered range. Its name tells its `says` from the others'."""
    return [
        action.model_copy(update={"name": name, "says": action.says and f"{action.says} ({name})"})
        for name in _numbered(action.name)
    ] or [action]


def _natural_order(name: str) -> list[str | int]:
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d{1,99})", name))]


def _added(terms: Sequence[str]) -> str:
    if len(terms) <= _LONGEST_CHAIN:
        operands = (term if _OPERAND.fullmatch(term) else f"({term})" for term in terms)
        return f"({' + '.join(operands)})"
    half = (len(terms) + 1) // 2
    return f"({_added(terms[:half])} + {_added(terms[half:])})"


class _Expander:
    """Writes out patterns over a table's columns, the actions, and the terms defined so far."""

    def __init__(self, columns: Sequence[str], actions: Sequence[str]) -> None:
        self._columns = columns
        self._actions = actions
        self._known = {*columns, *actions}
        self.terms: dict[str, str] = {}

    def members(self, pattern: str) -> list[str]:
        """What a pattern stands for: columns, or else actions, or else terms. Empty for a plain name."""
        if pattern in self._known or pattern in self.terms:
            return []
        for names in (self._columns, self._actions, list(self.terms)):
            # Sorted, so that `in_*` and `out_*` pair up whatever the order of the table.
            found = range_members(pattern, names) or sorted(
                fnmatch.filter(names, pattern), key=_natural_order
            )
            if found:
                return found
        if ends := _RANGE.fullmatch(pattern):
            for end in (end for end in ends.groups() if end not in self._known):
                hint = suggestion(end, self._known) or " Check its spelling."
                raise InputError(f"{end!r}, in the range {pattern!r}, is not a column of the data.{hint}")
            raise InputError(f"the range {pattern!r} is empty. Write the earlier column first.")
        return []

    def selector(self, selector: Selector) -> Selector:
        """The entry with each range as exact patterns. Under `names`, they would vouch for frozen columns."""
        match = []
        for pattern in selector.match:
            members = self.members(pattern) if _RANGE.fullmatch(pattern) else []
            match += [glob.escape(name) for name in members] or [pattern]
        return selector if match == selector.match else selector.model_copy(update={"match": match})

    def formulas(self, names: list[str], text: str) -> dict[str, str]:
        """The formula of each of `names`, from their common text."""
        is_group = len(names) > 1
        text = self.summed(text, shared=is_group, without=None if is_group else quote_name(names[0]))
        texts = self.each(text)
        if len(texts) not in (1, len(names)):
            raise InputError(
                f"{text[:200]!r} gives {len(texts)} values, but the key of {names[0]!r} takes {len(names)}. "
                "Use patterns of equal length, or add one up with sum()."
            )
        return dict(zip(names, texts * (len(names) // len(texts)), strict=True))

    def each(self, text: str) -> list[str]:
        """The text once for each member of its patterns."""
        lists = {pattern: found for pattern in _QUOTED.findall(text) if (found := self.members(pattern))}
        if len(set(map(len, lists.values()))) > 1:
            sizes = " and ".join(f"{pattern!r} has {len(found)}" for pattern, found in lists.items())
            raise InputError(f"patterns in one formula pair up, but {sizes}. Make them equally long.")

        def written(chosen: dict[str, str]) -> str:
            return _QUOTED.sub(lambda at: quote_name(chosen[at[1]]) if at[1] in chosen else at[0], text)

        rows = zip(*lists.values(), strict=True)
        return [written(dict(zip(lists, row, strict=True))) for row in rows] if lists else [text]

    def summed(self, text: str, shared: bool = False, without: str | None = None) -> str:
        """The text with each sum written out, `without` the column that it defines.

        If the text is `shared` by many formulas, each sum becomes a term, and so is parsed only once.
        """
        # For each open bracket: how it opened, and then the text of each argument so far.
        calls = [["", ""]]
        for token in _TOKEN.split(text):
            if token.endswith("("):
                calls.append([token, ""])
            elif token == ",":
                calls[-1].append("")
            elif token == ")" and len(calls) > 1:
                opening, *arguments = calls.pop()
                closed = f"{opening}{','.join(arguments)})"
                if opening != "(":
                    terms = [term.strip() for part in arguments for term in self.each(part)]
                    total = _added([term for term in terms if term != without])
                    closed = self._as_term(closed, total) if shared else total
                calls[-1][-1] += closed
            else:
                calls[-1][-1] += token
        # The parser refuses brackets that do not match.
        return ",".join(calls[0][1:]) if len(calls) == 1 else text

    def _as_term(self, call: str, total: str) -> str:
        name = call.replace("`", "")
        self.terms[name] = total
        return quote_name(name)
