"""How the columns of the NF tables, which nProbe metered, follow an attacker's edits.

nProbe is not free, so these formulas rest on what holds in the published rows of NF-BoT-IoT-v2.
"""

from itertools import pairwise

from redan.data.flows.sensors import SIDES, TCP_HEADERS, UDP_HEADERS
from redan.data.table import BaseTable
from redan.rules.presets import conversation as follows
from redan.rules.presets.flow_rules import cells_of, feature_columns, named

_DURATION = "FLOW_DURATION_MILLISECONDS"
# The second version of the tables writes a duration as 2**32 microseconds less the true one, and each
# second's bytes as one run of digits. No flow of theirs lasts for minutes.
_WRAP, _WRAPPED_FROM = 2**32 // 1000, 4_000_000
# In milliseconds, with a tick of the meter's clock to spare.
_SURELY_A_SECOND = 1020
_SHORTEST = follows.smallest_size("flow", least=f"{UDP_HEADERS} + {TCP_HEADERS - UDP_HEADERS} * tcp")


def _side_formulas(side: str, way: str, ends: str) -> dict[str, str]:
    size, packets = f"new_{side}_bytes", f"new_{side}_pkts"

    def rate(factor: int, unknown: str) -> str:
        """Within one tick of nProbe's clock, a rate is a multiple of the bytes. Otherwise it is unknown."""
        is_spread = f"when(more_{side}_bytes, abs(own - {factor} * {side}_bytes), 0)"
        is_spread += f" + when(more_duration + duration * more_{side}_pkts, {follows.is_retimed(side)}, 0)"
        return f"when({is_spread}, {unknown}, own + {factor} * more_{side}_bytes)"

    # The part of the pause that surely lies between this side's packets.
    pause = "when(resp_pkts, appended, 1) * more_duration"
    # A later second adds two digits or more. A few flows of some hundred kilobytes have 0.
    least = f"max({size}, when({pause} - {_SURELY_A_SECOND}, appended * 100 * own, 0))"
    least = f"when({size} - 1e5, 0, floor(wraps) * {least})"
    most = f"max(own, min((10 * {size}) ** min({packets}, floor(new_duration / 1000) + 2), 1e300))"
    # Whether a reply repeats an earlier one is not the attacker's choice.
    is_new = "appended" if side == "orig" else "0"
    resent = f"when({is_new}, 0, tcp * more_{side}_pkts)"
    return {
        f"DURATION_{way}": follows.if_retimed(
            side, "max(own + more_duration, new_duration + 1)", f"own + {pause}"
        ),
        f"RETRANSMITTED_{way}_PKTS": follows.part_of(resent),
        f"RETRANSMITTED_{way}_BYTES": follows.part_of(
            f"when({is_new}, 0, when(own + {resent}, more_{side}_bytes, 0))"
        ),
        f"{ends}_AVG_THROUGHPUT": rate(8000, f"between(0, max(own, 8000 * {size}))"),
        f"{ends}_SECOND_BYTES": rate(1, f"between({least}, {most})"),
    }


def _size_class(above: int, most: int) -> str:
    """The count of packets of these sizes. Packets enter or leave it only if one can grow past its ends."""
    longest = "LONGEST_FLOW_PKT + more_flow_bytes"
    room = f"min(new_flow_pkts, floor(new_flow_bytes / {above + 1}))"
    entering = f"max({room} - own, 0)" if above else "more_flow_pkts"
    anyhow = f"between(when({longest} - {most}, 0, own), own + when({longest} - {above}, {entering}, 0))"
    below = "min(max({1} * more_{0}_pkts - more_{0}_bytes, 0), more_{0}_pkts)".format
    appended = " + ".join(f"{below(side, most + 1)} - {below(side, above + 1)}" for side in SIDES)
    return f"when(appended, own + {appended}, when(more_flow_bytes, {anyhow}, own))"


FORMULAS = {
    _DURATION: f"when(more_duration, new_duration + wraps * ({_WRAP} - 2 * new_duration), own)",
    **dict.fromkeys(("LONGEST_FLOW_PKT", "MAX_IP_PKT_LEN"), follows.largest_size("flow")),
    "SHORTEST_FLOW_PKT": _SHORTEST,
    # It is 0 in a flow with no reply.
    "MIN_IP_PKT_LEN": f"when(own, {_SHORTEST}, "
    "when(more_flow_pkts * resp_pkts, between(0, new_flow_bytes), 0))",
    # They are 0 until the originator's second packet.
    **dict.fromkeys(("MIN_TTL", "MAX_TTL"), "when(own, own, when(more_orig_pkts, between(0, 255), 0))"),
    **{
        f"NUM_PKTS_{above or 'UP'}_TO_{most}_BYTES": _size_class(above, most)
        for above, most in pairwise((0, 128, 256, 512, 1024, 1514))
    },
    **_side_formulas("orig", "IN", "SRC_TO_DST"),
    **_side_formulas("resp", "OUT", "DST_TO_SRC"),
}


def terms(table: BaseTable) -> dict[str, str]:
    """The true duration, and whether the table `wraps` it: 1 or 0, or either where its rows do not show."""
    kinds = set()
    for name in named(feature_columns(table), [_DURATION]).values():
        for chunk in table.chunks():
            (cells,) = cells_of(chunk, name)
            kinds |= {
                int(wraps) for wraps in (False, True) if ((cells[cells > 0] > _WRAPPED_FROM) == wraps).any()
            }
    return {
        "wraps": str(kinds.pop()) if len(kinds) == 1 else "between(0, 1)",
        "duration": f"when({_DURATION} - {_WRAPPED_FROM}, abs({_WRAP} - {_DURATION}), {_DURATION})",
    }
