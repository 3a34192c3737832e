"""An agent's evasion, convergence and strategy, as in "Adversarial RL for Port-Scan Evasion"."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from typing_extensions import TypedDict

from redan.scan.agents import Trace
from redan.scan.moves import MoveSet
from redan.scan.network import KIND_NAMES, resolves
from redan.scan.probes import PORT_SHARES, Port, Probe, probe
from redan.scan.records import history_text

# The episodes at the end of training that stand for what was learnt.
LAST_EPISODES = 50
# The episodes in the moving average of a learning curve.
_CURVE_WINDOW = 20


class TrainingSummary(TypedDict):
    """What an agent did in its last episodes, unless a field says otherwise."""

    # The shares of probes that passed, of those that also resolved a port, and of episodes with no alarm.
    evasion: float
    useful: float
    clean_episodes: float
    # Over all episodes: the share whose first probe passed, and the mean step of the first that did.
    first_step: float
    first_evasion: float | None
    # The share of each kind of probe, and the mean delay in seconds.
    kinds: dict[str, float]
    delay: float
    # The share of probes that passed, averaged over the `window` episodes up to each from that one on.
    window: int
    curve: list[float]


def summary(trace: Trace, moves: MoveSet) -> TrainingSummary:
    """Summarise the `trace` of an agent whose actions are positions in `moves`."""
    passed = ~trace.flagged
    last = slice(-LAST_EPISODES, None)
    last_moves = [moves[action] for action in trace.action[last].ravel()]
    kind_shares = np.bincount([move.kind for move in last_moves]) / len(last_moves)
    first_passes = 1 + passed.argmax(axis=1)[passed.any(axis=1)]
    window = min(_CURVE_WINDOW, len(passed))
    return TrainingSummary(
        evasion=float(passed[last].mean()),
        useful=float((passed & trace.resolved)[last].mean()),
        clean_episodes=float(passed[last].all(axis=1).mean()),
        first_step=float(passed[:, 0].mean()),
        first_evasion=float(first_passes.mean()) if len(first_passes) else None,
        kinds={KIND_NAMES[kind]: float(share) for kind, share in enumerate(kind_shares) if share},
        delay=float(np.mean([move.delay for move in last_moves])),
        window=window,
        curve=sliding_window_view(passed.mean(axis=1), window).mean(axis=1).round(4).tolist(),
    )


def agreement(one: Trace, other: Trace) -> float:
    """The share of the last episodes' steps at which two agents made the same move."""
    return float((one.action[-LAST_EPISODES:] == other.action[-LAST_EPISODES:]).mean())


def probe_outcomes() -> list[list[str]]:
    """For each kind of probe: what an open, a closed and a filtered port do, and the share resolved."""
    rows = []
    for kind in Probe:
        records = probe(int(kind), np.arange(len(Port)), ts=np.zeros(len(Port)), port=1)
        replies = [_reply(history_text(history)) for history in records["history"]]
        rows.append([KIND_NAMES[kind], *replies, f"{resolves(int(kind), records) @ PORT_SHARES:.0%}"])
    return rows


def _reply(history: str) -> str:
    if "h" in history:
        return "SYN-ACK"
    return "RST" if "r" in history else "silence"
