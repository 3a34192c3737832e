"""A result's resolved rules, in words."""

import math
from collections.abc import Sequence

from redan.core.errors import listing
from redan.core.limits import UNLIMITED
from redan.core.phrases import change_in_words
from redan.core.text import plural, shorten
from redan.report.document import Block, Bullets, Section, TextTable
from redan.report.records import FeatureRule, ResolvedRules

_MOST_ENTRIES = 200
_MOST_NAMES = 2_000
# Up to this many editable columns, a cost is told as the change that it buys in each.
_FEW_COLUMNS = 6
_VERBS = {
    True: {"both": "add or remove", "increase": "add", "decrease": "remove"},
    False: {"both": "raise or lower", "increase": "raise", "decrease": "lower"},
}


def cost_text(cost: float) -> str:
    return "unlimited" if cost >= UNLIMITED else f"{cost:g}"


def budget_in_words(rules: ResolvedRules, budget: float) -> str:
    """What the budget lets an attacker do: "change up to 5 features"."""
    if not entries(rules):
        return "change nothing"
    if budget >= UNLIMITED:
        return "edit without limit"
    if counts_features(rules):
        verbs = {_VERBS[True][entry["allow"]] for entry in entries(rules)}
        return f"{'add' if verbs == {'add'} else 'change'} up to {plural(int(budget), 'feature')}"
    return f"spend up to {budget:g}"


def buys(rules: ResolvedRules, cost: float) -> str | None:
    """A cost in the attacker's units: "hold 2 s longer or send 200 more bytes". None if too long."""
    listed = entries(rules)
    if cost >= UNLIMITED or counts_features(rules):
        return budget_in_words(rules, cost)
    if sum(len(entry["names"]) for entry in listed) <= _FEW_COLUMNS:
        *others, last = [
            words for entry in listed for name in entry["names"] if (words := _bought(entry, name, cost))
        ] or ["change nothing"]
        if not others:
            return last
        return ", ".join(others) + (
            f" and {last}" if rules["combine"] == "max" else f" or {last}, or mix them"
        )
    if len(price := {entry["price"] for entry in listed}) > 1 or any("flat_price" in e for e in listed):
        return None
    how = {"sum": "the features by {} in all", "max": "each feature by {}", "l2": "the features by {} (L2)"}
    return None if price == {0} else "move " + how[rules["combine"]].format(f"{cost / price.pop():.4g}")


def allowance(rules: ResolvedRules, cost: float, commonest: Sequence[str]) -> str:
    """As `buys`, or else by one example: the first of the `commonest` columns that the cost can move."""
    if words := buys(rules, cost):
        return words
    examples = (
        _bought(entry, name, cost) for name in commonest for entry in entries(rules) if name in entry["names"]
    )
    example = next(filter(None, examples), None)
    return f"spend up to {cost:g}" + (f", for instance to {shorten(example, 100)}" if example else "")


def _bought(entry: FeatureRule, name: str, cost: float) -> str | None:
    """The largest change of one column that a cost buys, if it buys any."""
    left = cost - entry.get("flat_price", 0)
    span = 1 if entry["binary"] else entry.get("max", math.inf) - entry.get("min", -math.inf)
    amount = min(float(f"{left / entry['price']:.10g}") if entry["price"] else math.inf, span)
    if amount == math.inf:
        return f"{_VERBS[False][entry['allow']]} {name} at will" if left >= 0 else None
    amount = math.floor(amount) if entry["binary"] or entry.get("integer") else amount
    if min(left, amount) < 0 or not amount:
        return None
    if entry["allow"] == "both" and not entry.get("says"):
        return f"{_VERBS[entry['binary']]['both']} {name}" + ("" if entry["binary"] else f" by {amount:g}")
    return edit_in_words(entry, name, *((amount, 0) if entry["allow"] == "decrease" else (0, amount)))


def edit_in_words(entry: FeatureRule, name: str, old: float, new: float) -> str:
    only_falls = entry["allow"] == "decrease"
    phrases = entry.get("says", ())
    return change_in_words(name, old, new, binary=entry["binary"], phrases=phrases, only_falls=only_falls)


def phrases_by_column(rules: ResolvedRules) -> dict[str, list[str]]:
    """For each column that has any, the phrase for an increase and then the one for a decrease."""
    return {
        name: says * 2 if entry["allow"] == "decrease" else says
        for entry in entries(rules)
        if (says := entry.get("says"))
        for name in entry["names"][:_MOST_NAMES]
    }


def restricts(rules: ResolvedRules, frozen: list[str]) -> bool:
    """Whether anything but cost limits the attacker: a frozen feature, direction, bound or constraint."""
    constraints = rules["constraints"] or rules.get("one_hot") or rules.get("derived_ranges")
    narrow = any(entry["allow"] != "both" or "min" in entry or "max" in entry for entry in entries(rules))
    return bool(frozen or constraints or narrow)


def cost_label(rules: ResolvedRules) -> str:
    return "features changed" if counts_features(rules) else "cost of the edits"


def prices(rules: ResolvedRules) -> str:
    """What a unit of cost is."""
    if counts_features(rules):
        return "Adding or removing a feature costs 1."
    if bought := buys(rules, 1):
        return f"For a cost of 1, the attacker may {bought}."
    how = {"sum": "the sum of its changes", "max": "its dearest change", "l2": "the L2 norm of its changes"}
    return f"An evasion costs {how[rules['combine']]}, priced as below."


def rules_section(rules: ResolvedRules, frozen: list[str]) -> Section:
    """Who may change what, and at what price: by groups of features, and then one by one."""
    groups = [
        (entry["names"], _VERBS[entry["binary"]][entry["allow"]], _price(entry)) for entry in entries(rules)
    ]
    if frozen:
        groups.append((frozen, "nothing (frozen)", "-"))
    rows = [(listing((shorten(name, 100) for name in names), 6), *terms) for names, *terms in groups]
    blocks: list[Block] = [_rules_table(rows, _MOST_ENTRIES)]
    each = [(shorten(name, 100), *terms) for names, *terms in groups for name in names]
    if len(each) > len(rows):
        blocks.append(
            Section(f"Each of the {len(each):,}, by name", [_rules_table(each, _MOST_NAMES)], folded=True)
        )
    formulas = [
        f"{name} = {text}" for name, text in (rules.get("derived", {}) | rules.get("terms", {})).items()
    ]
    if constraints := [*rules["constraints"], *rules.get("derived_ranges", ()), *formulas]:
        listed = [shorten(text, 500) for text in constraints[:_MOST_ENTRIES]]
        if len(listed) < len(constraints):
            listed.append(f"and {len(constraints) - len(listed):,} more")
        blocks.append(
            Section(f"Constraints and formulas ({len(constraints):,})", [Bullets(listed)], folded=True)
        )
    return Section("What the attacker may change", blocks)


def _rules_table(rows: list[tuple[str, ...]], most: int) -> TextTable:
    caption = f"The first {most:,} of {len(rows):,}. All are in result.json." if len(rows) > most else ""
    head = ("features", "the attacker may", "price a unit")
    return TextTable(head, rows[:most], caption, searchable=len(rows) > 20)


def _price(entry: FeatureRule) -> str:
    return f"{entry['price']:.6g}" + (
        f", and {entry['flat_price']:.6g} once" if entry.get("flat_price") else ""
    )


def entries(rules: ResolvedRules) -> list[FeatureRule]:
    """The rules for features, then each action as a feature that starts at 0 and can only rise."""
    listed = list(rules["features"])
    for action in rules.get("actions", ()):
        entry = FeatureRule(
            names=[action["name"]], allow="increase", price=action.get("price", 0), binary=False
        )
        entry["says"] = [action["says"]] if "says" in action else []
        entry["integer"] = action.get("integer", False)
        if "flat_price" in action:
            entry["flat_price"] = action["flat_price"]
        if "max" in action:
            entry["min"], entry["max"] = 0, action["max"]
        listed.append(entry)
    return listed


def counts_features(rules: ResolvedRules) -> bool:
    """Whether a cost is simply the number of 0/1 features changed."""
    return rules["combine"] == "sum" and all(e["binary"] and e["price"] == 1 for e in entries(rules))
