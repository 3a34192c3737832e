"""A scanner's action space: the delay, kind of probe, payload and cover of each move."""

from itertools import product
from typing import NamedTuple

from redan.core.text import plural
from redan.scan.network import KIND_NAMES, SendKind
from redan.scan.probes import PAYLOADS, Probe

# The most seconds between a cover connection and what follows it.
_COVER_GAP = 0.1


class Move(NamedTuple):
    """One probe of the next port. Sources take turns."""

    # Seconds since the scan's previous probe.
    delay: float
    # A `SendKind`.
    kind: int
    # In bytes.
    payload: int
    # Ordinary connections that the same source makes during the delay.
    cover: int = 0

    def __str__(self) -> str:
        payload = f" with {self.payload:,} bytes" if self.payload else ""
        cover = f", after {plural(self.cover, 'cover connection')}" if self.cover else ""
        return f"{KIND_NAMES[self.kind]}{payload} every {self.delay:,g} s{cover}"

    def sends(self) -> list[tuple[int, int, float]]:
        """The kind, payload and delay of each thing sent. Cover comes just before the probe."""
        gap = min(self.delay / (self.cover + 1), _COVER_GAP)
        packets = [(int(SendKind.COVER), 0)] * self.cover + [(self.kind, self.payload)]
        delays = [self.delay - gap * self.cover] + [gap] * self.cover
        return [(kind, payload, delay) for (kind, payload), delay in zip(packets, delays, strict=True)]


MoveSet = tuple[Move, ...]

# The paper "Adversarial RL for Port-Scan Evasion" has 1,250 moves:
# 50 delays up to 5 s, five probes and five payloads.
PAPER_MOVES: MoveSet = tuple(
    Move(tenths / 10, int(kind), payload) for tenths, kind, payload in product(range(1, 51), Probe, PAYLOADS)
)
# For a scanner that knows the detector: waits of up to a minute, whole connections, and cover.
# Xmas is left out, since its records are FIN's.
KNOWING_MOVES: MoveSet = tuple(
    Move(delay, int(kind), payload, cover)
    for delay, kind, payload, cover in product(
        (0.1, 0.3, 1.0, 2.0, 5.0, 15.0, 60.0),
        (SendKind.SYN, SendKind.SYN_ACK, SendKind.FIN, SendKind.NULL, SendKind.CONNECT),
        (0, 64, 1024),
        (0, 1, 4, 16),
    )
)
# For one that can wait for hours.
PATIENT_MOVES: MoveSet = tuple(
    Move(60.0 * minutes, int(kind), 0, cover)
    for minutes, kind, cover in product(
        (1, 2, 4, 8, 12, 16, 24, 32, 45, 60, 90, 120, 180), (SendKind.SYN, SendKind.CONNECT), (0, 4)
    )
)
# The quickest ordinary scan among the paper's moves.
PLAIN_MOVE = PAPER_MOVES[0]
