"""Presets for Argus and Zeek flows, and the means to fit a flow preset to the columns at hand."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from redan.core.errors import InputError, listing
from redan.data.table import Table, indicator
from redan.rules.schema import Action, Entry, Rules

BUDGET = 20.0
_WORD = re.compile(r"`[^`]*`|\b[A-Za-z_]\w*\b")
# Flow meters keep time in microseconds, so no flow that lasts at all is shorter.
SECONDS: dict[str, Any] = {"price": 1.0, "min": 1e-6, "says": "hold {} s longer"}
PACKETS: dict[str, Any] = {"price": 1.0, "integer": True, "says": "send {} more packet(s)"}
_BYTES: dict[str, Any] = {"price": 0.01, "integer": True, "says": "send {} more byte(s)"}
_PACKETS_BACK = PACKETS | {"says": "get {} more packet(s) back"}
_BYTES_BACK = _BYTES | {"says": "get {} more byte(s) back"}


@dataclass
class Fitting:
    """Rules written for a layout's whole record, fitted to the columns that a table has.

    In formulas, a key stands for that column's recorded value. For a column that the table lacks, it
    stands for the key's entry in `otherwise`: a formula, or the range that the value could have.
    """

    layout: str
    table: Table
    # The table's name for each key that it has.
    names: Mapping[str, str]
    otherwise: Mapping[str, str]
    terms: dict[str, str] = field(default_factory=dict)
    features: list[Entry] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)

    def grows(self, key: str, settings: Mapping[str, Any]) -> None:
        """Let a quantity grow, by the term `more_<key>` to the term `new_<key>`."""
        if key in self.names:
            self.features.append(Entry(names=[self.names[key]], allow="increase", **settings))
            self.terms[f"new_{key}"] = f"`{self.names[key]}`"
            self.terms[f"more_{key}"] = f"new_{key} - {key}"
        else:
            self.actions.append(Action(name=f"more_{key}", **settings))
            self.terms[f"new_{key}"] = f"{key} + more_{key}"

    def rules(self, derived: Mapping[str, str], constraints: Iterable[str]) -> Rules:
        """The formulas for the columns at hand, and the constraints that their values settle."""
        if not self.features and not derived.keys() & self.names.keys():
            raise InputError(
                f"{self.table.source} has none of the columns that the {self.layout} preset changes, such as "
                f"{listing(derived, 3)}. Draft rules for it with `redan rules`."
            )
        terms: dict[str, str] = {}
        formulas = {self.names[k]: self._fit(text, terms) for k, text in derived.items() if k in self.names}
        settled = [self._fit(text, terms) for text in constraints if not self._ranged(text)]
        parts = {"constraints": settled, "features": self.features, "actions": self.actions}
        written: dict[str, Any] = parts | {"terms": terms, "derived": formulas}
        return Rules(combine="max", default="none", budget=BUDGET, **{k: v for k, v in written.items() if v})

    def _meaning(self, word: str) -> str | None:
        return None if word in self.names else self.terms.get(word) or self.otherwise.get(word)

    def _ranged(self, text: str) -> bool:
        words = _WORD.findall(text)
        return "between" in words or any(self._ranged(self._meaning(word) or "") for word in words)

    def _fit(self, text: str, used: dict[str, str]) -> str:
        """`text` in the table's own names. Adds the terms that it needs to `used`."""

        def fit(match: re.Match[str]) -> str:
            word = match[0]
            if word in self.names:
                return f"old({_quoted(self.names[word])})"
            if word.startswith("`"):
                return _quoted(word[1:-1])
            if (meaning := self._meaning(word)) is None:
                return word
            if _WORD.fullmatch(meaning) or meaning.isdigit():
                return self._fit(meaning, used)
            if word not in used:
                used[word] = self._fit(meaning, used)
            return word

        return _WORD.sub(fit, text)


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def _own_names(table: Table, keys: Iterable[str]) -> dict[str, str]:
    return {key: key for key in keys if key in table.position}


def argus(table: Table) -> Rules:
    """A bot and its controller hold a flow open, add packets and add bytes each way. Nothing shrinks.

    A cost of 1 buys one second, one packet and 100 bytes each way. Every added packet carries at least
    42 bytes of headers, packets average at most 1,514 bytes, and a flow that lasts has two packets.
    """
    has = table.position.keys()
    otherwise = {
        "Dur": "between(0, 3600)",
        "TotPkts": "between(1, 1e9)",
        "SrcBytes": "between(0, 1e12)",
        "DstBytes": "between(0, 1e12)",
        "TotBytes": "SrcBytes + DstBytes",
    }
    for key, above, below in (
        ("Dur", "TotPkts", "PktsPerSec"),
        ("Dur", "TotBytes", "BytesPerSec"),
        ("TotPkts", "TotBytes", "BytesPerPkt"),
    ):
        if {above, below} <= has:
            otherwise[key] = f"when({below}, {above} / {below}, 0)"
    rates = {
        "BytesPerSec": "new_TotBytes / new_Dur",
        "PktsPerSec": "new_TotPkts / new_Dur",
        "BytesPerPkt": "new_TotBytes / new_TotPkts",
    }
    flow = Fitting("argus", table, _own_names(table, [*otherwise, *rates]), otherwise)
    growing = {"Dur": SECONDS, "TotPkts": PACKETS, "SrcBytes": _BYTES, "DstBytes": _BYTES_BACK}
    for key, settings in growing.items():
        flow.grows(key, settings)
    both = {"SrcBytes", "DstBytes"} <= has
    total = "new_SrcBytes + new_DstBytes" if both else "TotBytes + more_SrcBytes + more_DstBytes"
    flow.terms["new_TotBytes"] = "`TotBytes`" if "TotBytes" in has else total
    constraints = [
        "42 * more_TotPkts <= more_SrcBytes + more_DstBytes",
        "new_TotBytes <= 1514 * new_TotPkts",
        "when(new_Dur, 2, 1) <= new_TotPkts",
    ]
    return flow.rules({"TotBytes": total} | rates, constraints)


def zeek(table: Table) -> Rules:
    """The originator holds a connection open and adds packets and payload; so does a responder that answered.

    A cost of 1 buys one second, and one packet and 100 bytes each way. Added packets have plain IPv4
    headers, payload averages at most 1,460 bytes a packet, and a connection that lasts has two packets.
    The protocol, the state and missed_bytes are frozen.
    """
    tcp = indicator("proto", "tcp")
    otherwise = {
        "duration": "between(0, 1e6)",
        "tcp": "0" if "proto" in table.categories else "between(0, 1)",
    }
    for way in ("orig", "resp"):
        otherwise |= {f"{way}_{count}": "between(0, 1e12)" for count in ("pkts", "bytes", "ip_bytes")}
    names = _own_names(table, otherwise) | ({"tcp": tcp} if tcp in table.position else {})
    flow = Fitting("zeek", table, names, otherwise, {"header": "28 + 12 * tcp"})
    growing = {"duration": SECONDS, "orig_pkts": PACKETS, "orig_bytes": _BYTES}
    for key, settings in (growing | {"resp_pkts": _PACKETS_BACK, "resp_bytes": _BYTES_BACK}).items():
        flow.grows(key, settings)
    constraints = [
        "when(new_duration, 2, 0) <= new_orig_pkts + new_resp_pkts",
        "more_resp_pkts <= 1e9 * resp_pkts",
    ]
    derived = {}
    for way in ("orig", "resp"):
        derived[f"{way}_ip_bytes"] = f"{way}_ip_bytes + more_{way}_bytes + header * more_{way}_pkts"
        constraints.append(f"new_{way}_bytes <= 1460 * new_{way}_pkts")
    return flow.rules(derived, constraints)
