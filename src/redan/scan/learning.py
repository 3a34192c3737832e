"""What the paper reads from an agent's training: evasion, convergence, first evasion and strategy."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from redan.scan.agents import Trace
from redan.scan.moves import Moves
from redan.scan.network import KIND_NAMES, resolves
from redan.scan.probes import PORT_SHARES, Port, Probe, probe
from redan.scan.records import history_text

LAST, SMOOTHING = 50, 20


def summary(trace: Trace, moves: Moves) -> dict[str, Any]:
    """First evasion is over all episodes. The rest but the curve is over the last 50."""
    passed, late = ~trace.flagged, trace.action[-LAST:].ravel()
    kinds = np.bincount([moves[action].kind for action in late]) / len(late)
    firsts = 1 + passed.argmax(axis=1)[passed.any(axis=1)]
    window = min(SMOOTHING, len(passed))
    return {
        "evasion": float(passed[-LAST:].mean()),
        "useful": float((passed & trace.resolved)[-LAST:].mean()),
        "clean_episodes": float(passed[-LAST:].all(axis=1).mean()),
        "first_step": float(passed[:, 0].mean()),
        "first_evasion": float(firsts.mean()) if len(firsts) else None,
        "kinds": {KIND_NAMES[kind]: float(share) for kind, share in enumerate(kinds) if share},
        "delay": float(np.mean([moves[action].delay for action in late])),
        # The moving average that ends at each episode from `window` on.
        "window": window,
        "curve": sliding_window_view(passed.mean(axis=1), window).mean(axis=1).round(4).tolist(),
    }


def agreement(one: Trace, other: Trace) -> float:
    """The share of the last 50 episodes' steps at which two agents made the same move."""
    return float((one.action[-LAST:] == other.action[-LAST:]).mean())


def revealed() -> list[list[str]]:
    """For each kind of probe: what an open, a closed and a filtered port do, and the share resolved."""
    rows = []
    for kind in Probe:
        records = probe(int(kind), np.arange(len(Port)), ts=np.zeros(len(Port)), port=1)
        histories = map(history_text, records["history"])
        replies = ["SYN-ACK" if "h" in seen else "RST" if "r" in seen else "silence" for seen in histories]
        rows.append([KIND_NAMES[kind], *replies, f"{resolves(int(kind), records) @ PORT_SHARES:.0%}"])
    return rows
