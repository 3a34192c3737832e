"""A result's resolved rules, in words."""

import re

from redan.core.errors import listing
from redan.core.text import counted, shortened
from redan.report.document import Block, Bullets, Section, Table
from redan.report.folder import Record

_MOST_ENTRIES, _MOST_NAMES = 200, 2_000


def spending(rules: Record, budget: float) -> str:
    """What the budget lets an attacker do: "change up to 5 features"."""
    if not _entries(rules):
        return "change nothing"
    if _counts_features(rules):
        return f"change up to {counted(int(budget), 'feature')}"
    return f"spend up to {budget:g}"


def restricts(rules: Record, frozen: list[str]) -> bool:
    """Whether the rules forbid some edits that the budget would buy."""
    ties = rules["constraints"] or rules.get("one_hot") or rules.get("derived_ranges")
    narrow = any(entry["allow"] != "both" or {"min", "max"} & {*entry} for entry in _entries(rules))
    return bool(frozen or ties or narrow)


def cost_label(rules: Record) -> str:
    return "features changed" if _counts_features(rules) else "cost of the edits"


def prices(rules: Record) -> str:
    """What a unit of cost is."""
    if _counts_features(rules):
        return "Adding or removing a feature costs 1."
    entries, summed = _entries(rules), rules["combine"] == "sum"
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


def rules_section(rules: Record, frozen: list[str]) -> Section:
    """Who may change what, and at what price."""
    entries = _entries(rules)
    words = {
        True: {"both": "add or remove", "increase": "add", "decrease": "remove"},
        False: {"both": "raise or lower", "increase": "raise", "decrease": "lower"},
    }
    rows = [
        (_named(entry["names"], 6), words[entry["binary"]][entry["allow"]], f"{entry['price']:.6g}")
        for entry in entries[:_MOST_ENTRIES]
    ]
    cut = f"The first {len(rows)} of {len(entries):,} entries. All are in result.json."
    blocks: list[Block] = [
        Table(
            ("features", "the attacker may", "price a unit"),
            rows,
            cut * (len(rows) < len(entries)),
            len(rows) > 20,
        )
    ]
    formulas = [
        f"{name} = {text}" for key in ("derived", "terms") for name, text in rules.get(key, {}).items()
    ]
    if ties := [*rules["constraints"], *rules.get("derived_ranges", ()), *formulas]:
        listed = [shortened(text, 500) for text in ties[:_MOST_ENTRIES]]
        listed += [f"and {len(ties) - len(listed):,} more"] * (len(listed) < len(ties))
        blocks.append(Section(f"Constraints and formulas ({len(ties):,})", [Bullets(listed)], folded=True))
    if frozen:
        blocks.append(
            Section(f"Frozen features ({len(frozen):,})", [_named(frozen, _MOST_NAMES)], folded=True)
        )
    return Section("What the attacker may change", blocks)


def _named(names: list[str], most: int) -> str:
    return listing((shortened(name, 100) for name in names), most)


def _entries(rules: Record) -> list[Record]:
    actions = [
        {"names": [action["name"]], "allow": "increase", "binary": False, "price": action["price"]}
        | ({"says": [action["says"]]} if "says" in action else {})
        for action in rules.get("actions", ())
    ]
    return [*rules["features"], *actions]


def _counts_features(rules: Record) -> bool:
    return rules["combine"] == "sum" and all(e["binary"] and e["price"] == 1 for e in _entries(rules))
