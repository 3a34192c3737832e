"""What an attacker does to a flow, in the quantities that every meter's counts come from.

It pauses, pads its packets and appends new ones. The responder answers at most each new TCP packet with an
empty one, unless the attacker controls it too. A format says which columns hold these quantities, and gives
each other column one of the formulas here. A *scope* is "orig", "resp" or the whole "flow".
"""

from dataclasses import dataclass

from redan.data.flows.sensors import ETHERNET_HEADER, SECONDS, SIDES, TCP_HEADERS, UDP_HEADERS
from redan.rules.presets.flow_rules import HOLD, SEND_PACKETS, FlowRulesBuilder
from redan.rules.schema import Action

ABOUT = """The attacker holds a flow open, and adds packets and bytes. Nothing shrinks.

A cost of 1 buys one second, and one packet and 100 bytes each way. Added packets have IPv4 headers, packets
fit an Ethernet frame on average, and a flow that lasts has two. Addresses, ports, the protocol, the state
and what the applications said are frozen.
"""
ONE_END = """A responder that answered may acknowledge each new TCP packet, and sends no more payload.
For a bot and its own controller, add +both-ends to the preset's name."""
BOTH_ENDS = "The attacker also writes the replies, but a port that refused sends no payload."

SEND_BYTES = Action(name="bytes", price=0.01, integer=True, says="send {} more byte(s)")
GET_BYTES = SEND_BYTES.model_copy(update={"says": "get {} more byte(s) back"})
GET_PACKETS = SEND_PACKETS.model_copy(update={"says": "get {} more packet(s) back"})
# One way to make an edit, which settles many ranges. An evasion may rely on it, and a proof covers all ways.
_APPEND = Action(
    name="append", price=1.0, integer=True, max=1.0, says="put the pause and bytes in the new packets, evenly"
)
_MOST_PAYLOAD = 1460
# An acknowledgement may carry TCP's timestamps, and Ethernet's padding is shorter than they are.
_TIMESTAMPS = 12


def hold(unit: str, *, whole: bool) -> Action:
    """A pause, in a meter's unit of time."""
    steps = {"integer": True, "min": None} if whole else {"min": 1e-6 / SECONDS[unit]}
    return HOLD.model_copy(update={"price": SECONDS[unit], "says": f"hold {{}} {unit} longer", **steps})


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """What the rules know of a table's flows. Each formula is 1 for the rows of which it is true."""

    # What the counts of bytes include, as in `SensorFormat`.
    sizes: str
    both_ends: bool
    # None where the features do not show the protocol.
    tcp: str | None
    # The responder refused the connection; in a one-way record, the sender did.
    refused: str | None = None
    is_refusal: str | None = None

    def counted(self, ip_headers: int) -> int:
        """The bytes that the meter counts for a packet with these headers and no payload."""
        return {"payload": 0, "ip": ip_headers, "frames": ip_headers + ETHERNET_HEADER}[self.sizes]

    @property
    def largest(self) -> int:
        """The bytes that it counts for a full packet."""
        return _MOST_PAYLOAD + self.counted(TCP_HEADERS)

    def allow_replies(self, builder: FlowRulesBuilder) -> dict[str, str]:
        """Let the responder's bytes grow, and give their formula if the attacker does not choose them."""
        if self.both_ends:
            builder.allow_growth("resp_bytes", GET_BYTES)
            return {}
        least, most = self.counted(TCP_HEADERS), self.counted(TCP_HEADERS + _TIMESTAMPS)
        builder.terms["more_resp_bytes"] = f"more_resp_pkts * between({least}, {most})" if most else "0"
        builder.terms["new_resp_bytes"] = "resp_bytes + more_resp_bytes"
        return {"resp_bytes": "new_resp_bytes"} if most else {}

    def constraints(self, answered: str = "resp_pkts") -> list[str]:
        """The limits on what each side adds. `answered` is positive if the responder sent anything."""
        udp, tcp = self.counted(UDP_HEADERS), self.counted(TCP_HEADERS)
        empty = f"({udp} + {tcp - udp} * ({self.tcp}))" if self.tcp else udp
        limits = ["when(more_duration, 2, 0) <= new_flow_pkts"]
        for side, refused in zip(SIDES[: 1 + self.both_ends], (self.is_refusal, self.refused), strict=False):
            limits.append(f"new_{side}_bytes <= {self.largest} * new_{side}_pkts")
            if udp:
                limits.append(f"{empty} * more_{side}_pkts <= more_{side}_bytes")
            if refused:
                headers = f"{self.counted(TCP_HEADERS + _TIMESTAMPS)} * more_{side}_pkts"
                limits.append(f"more_{side}_bytes <= when({refused}, {headers}, 1e12)")
        if self.both_ends:
            return [*limits, f"more_resp_pkts <= 1e9 * {answered}"]
        return [*limits, f"more_resp_pkts <= when({self.tcp or 1}, when({answered}, more_orig_pkts, 0), 0)"]


def with_totals(builder: FlowRulesBuilder) -> None:
    """Define the whole flow's counts as the sums of the sides', where the format has not defined them.

    Also define `appended`: 1 if the old packets stay as they were, and any new replies follow the pause.
    """
    builder.actions.append(_APPEND)
    excess = " + ".join(f"max(more_{side}_bytes - {_MOST_PAYLOAD} * more_{side}_pkts, 0)" for side in SIDES)
    builder.terms["appended"] = (
        f"when({excess} + when(resp_pkts, 0, more_resp_pkts), 0, min(append, more_orig_pkts))"
    )
    actions = {action.name for action in builder.actions}
    for name in ("new_{}_pkts", "new_{}_bytes", "more_{}_pkts", "more_{}_bytes"):
        if name.format("flow") not in actions:
            builder.terms.setdefault(name.format("flow"), " + ".join(map(name.format, SIDES)))


# In these formulas `own` is the column's recorded value. `when(own, own, 0)` reads an empty cell as 0.


def mean_size(scope: str) -> str:
    return f"ratio(new_{scope}_bytes, new_{scope}_pkts)"


def _with_appended(scope: str, extreme: str, size: str) -> str:
    """The `extreme` of the recorded size and the `size` of each side's equal new packets."""
    formula = "when(own, own, 0)"
    for side in SIDES if scope == "flow" else [scope]:
        new = size.format(f"ratio(more_{side}_bytes, more_{side}_pkts)")
        formula = f"{extreme}({formula}, when(more_{side}_pkts, {new}, when(own, own, 0)))"
    return formula


def largest_size(scope: str) -> str:
    old, added = "when(own, own, 0)", f"more_{scope}_bytes"
    anyhow = f"between(max({old}, {mean_size(scope)}), {old} + {added})"
    return f"when({added}, when(appended, {_with_appended(scope, 'max', '-floor(-{})')}, {anyhow}), own)"


def smallest_size(scope: str, least: str = "0") -> str:
    """A new packet, of `least` bytes or more, may be the smallest, or all the old ones may be padded."""
    old, added, packets = "when(own, own, 0)", f"more_{scope}_bytes", f"more_{scope}_pkts"
    padded = f"when(new_{scope}_pkts - 1, {old}, {old} + {added})"
    anyhow = (
        f"between(when({packets}, min({old}, {least}), {padded}), min({old} + {added}, {mean_size(scope)}))"
    )
    appended = _with_appended(scope, "min", "floor({})")
    return f"when({packets} + {added}, when(appended, {appended}, {anyhow}), own)"


def size_deviation(scope: str) -> str:
    """New empty packets raise it by at most the old mean, and added bytes by at most their number."""
    old_mean = f"ratio(new_{scope}_bytes - more_{scope}_bytes, new_{scope}_pkts - more_{scope}_pkts)"
    added = f"more_{scope}_bytes"
    return f"when(more_{scope}_pkts + {added}, between(0, own + {old_mean} + {added}), own)"


def is_retimed(scope: str) -> str:
    """Positive if the gaps between a scope's packets may have changed."""
    changes = f"when(new_{scope}_pkts - 1, more_duration + more_{scope}_pkts, 0)"
    return f"when(appended, more_resp_pkts, {changes})" if scope == "resp" else changes


def if_retimed(scope: str, most: str = "new_duration", least: str = "0") -> str:
    """Anything up to `most` once there is a pause or a new packet, which the record cannot place."""
    return f"when({is_retimed(scope)}, between({least}, {most}), own)"


def part_of(added: str) -> str:
    """A count to which any of `added` may go."""
    return f"own + between(0, {added})"


def argus_rate(scope: str) -> str:
    """Argus's rates leave out one packet, since n packets span n - 1 gaps."""
    return f"ratio(max(new_{scope}_pkts - 1, 0), new_duration)"


def argus_load(side: str) -> str:
    return f"ratio(8 * (new_{side}_bytes - floor({mean_size(side)})), new_duration)"
