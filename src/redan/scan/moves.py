"""The moves that a scanner chooses from."""

from itertools import product
from typing import NamedTuple

from redan.scan.network import KIND_NAMES, Kind
from redan.scan.probes import PAYLOADS, Probe


class Move(NamedTuple):
    """One probe of the next port. Sources take turns."""

    # Seconds since the scan's previous probe.
    delay: float
    kind: int
    payload: int
    # Ordinary connections that the same source makes during the delay.
    cover: int = 0

    def __str__(self) -> str:
        payload = f" with {self.payload:,} bytes" if self.payload else ""
        cover = f", after {self.cover} cover connection{'s' * (self.cover > 1)}" if self.cover else ""
        return f"{KIND_NAMES[self.kind]}{payload} every {self.delay:,g} s{cover}"

    def sends(self) -> list[tuple[int, int, float]]:
        """The kind, payload and delay of each thing sent. Cover comes just before the probe."""
        gap = min(self.delay / (self.cover + 1), 0.1)
        sent = [(int(Kind.COVER), 0)] * self.cover + [(self.kind, self.payload)]
        return [(*one, gap if at else self.delay - gap * self.cover) for at, one in enumerate(sent)]


Moves = tuple[Move, ...]

# The paper's 1,250.
PAPER: Moves = tuple(
    Move(tenths / 10, int(kind), payload) for tenths, kind, payload in product(range(1, 51), Probe, PAYLOADS)
)
# For a scanner that knows the detector: waits of up to a minute, whole connections, and cover.
# Xmas is left out, since its records are FIN's.
KNOWING: Moves = tuple(
    Move(delay, int(kind), payload, cover)
    for delay, kind, payload, cover in product(
        (0.1, 0.3, 1.0, 2.0, 5.0, 15.0, 60.0),
        (Kind.SYN, Kind.SYN_ACK, Kind.FIN, Kind.NULL, Kind.CONNECT),
        (0, 64, 1024),
        (0, 1, 4, 16),
    )
)
# For one that can wait for hours.
PATIENT: Moves = tuple(
    Move(60.0 * minutes, int(kind), 0, cover)
    for minutes, kind, cover in product(
        (1, 2, 4, 8, 12, 16, 24, 32, 45, 60, 90, 120, 180), (Kind.SYN, Kind.CONNECT), (0, 4)
    )
)
# The quickest ordinary scan among the paper's moves.
PLAIN = PAPER[0]
