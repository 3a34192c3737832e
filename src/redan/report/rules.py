"""A result's resolved rules, in words."""

import re

from redan.core.errors import listing
from redan.core.text import plural, shorten
from redan.report.document import Block, Bullets, Section, TextTable
from redan.report.records import FeatureRule, ResolvedRules

_MOST_ENTRIES = 200
_MOST_NAMES = 2_000


def budget_in_words(rules: ResolvedRules, budget: float) -> str:
    """What the budget lets an attacker do: "change up to 5 features"."""
    if not _entries(rules):
        return "change nothing"
    if _counts_features(rules):
        return f"change up to {plural(int(budget), 'feature')}"
    return f"spend up to {budget:g}"


def restricts(rules: ResolvedRules, frozen: list[str]) -> bool:
    """Whether anything but cost limits the attacker: a frozen feature, direction, bound or constraint."""
    constraints = rules["constraints"] or rules.get("one_hot") or rules.get("derived_ranges")
    narrow = any(entry["allow"] != "both" or "min" in entry or "max" in entry for entry in _entries(rules))
    return bool(frozen or constraints or narrow)


def cost_label(rules: ResolvedRules) -> str:
    return "features changed" if _counts_features(rules) else "cost of the edits"


def prices(rules: ResolvedRules) -> str:
    """What a unit of cost is."""
    if _counts_features(rules):
        return "Adding or removing a feature costs 1."
    entries = _entries(rules)
    summed = rules["combine"] == "sum"
    if 0 < len(entries) <= 6 and all(entry.get("says") and entry["price"] for entry in entries):
        bought = []
        for entry in entries:
            amount = f"{1 / entry['price']:,.6g}"
            phrase = entry["says"][0].replace("{}", amount)
            bought.append(re.sub(r"\(s\)", "" if amount == "1" else "s", phrase))
        return f"A cost of 1 buys {'one' if summed else 'all'} of these: {', '.join(bought)}."
    return (
        f"An evasion costs {'the sum of its changes' if summed else 'its dearest change'}, priced as below."
    )


def rules_section(rules: ResolvedRules, frozen: list[str]) -> Section:
    """Who may change what, and at what price."""
    entries = _entries(rules)
    words = {
        True: {"both": "add or remove", "increase": "add", "decrease": "remove"},
        False: {"both": "raise or lower", "increase": "raise", "decrease": "lower"},
    }
    rows = [
        (_name_list(entry["names"], 6), words[entry["binary"]][entry["allow"]], f"{entry['price']:.6g}")
        for entry in entries[:_MOST_ENTRIES]
    ]
    cut = f"The first {len(rows)} of {len(entries):,} entries. All are in result.json."
    caption = cut if len(rows) < len(entries) else ""
    head = ("features", "the attacker may", "price a unit")
    blocks: list[Block] = [TextTable(head, rows, caption, searchable=len(rows) > 20)]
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
    if frozen:
        blocks.append(
            Section(f"Frozen features ({len(frozen):,})", [_name_list(frozen, _MOST_NAMES)], folded=True)
        )
    return Section("What the attacker may change", blocks)


def _name_list(names: list[str], most: int) -> str:
    return listing((shorten(name, 100) for name in names), most)


def _entries(rules: ResolvedRules) -> list[FeatureRule]:
    """The rules for features, then each action as a feature that can only rise."""
    entries = list(rules["features"])
    for action in rules.get("actions", ()):
        name = action["name"]
        says = [action["says"]] if "says" in action else []
        entries.append(
            FeatureRule(names=[name], allow="increase", price=action["price"], binary=False, says=says)
        )
    return entries


def _counts_features(rules: ResolvedRules) -> bool:
    """Whether a cost is simply the number of 0/1 features changed."""
    return rules["combine"] == "sum" and all(e["binary"] and e["price"] == 1 for e in _entries(rules))
