"""`redan serve`: a model behind HTTP, with a guard."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from redan import api
from redan.cli import common
from redan.cli.common import keywords_of


def serve(
    model: common.ModelFile,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8000,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs API keys.")] = "127.0.0.1",
    api_keys: Annotated[
        Path | None, Option(metavar="FILE", help="Clients' keys, one a line. Or set $REDAN_API_KEYS.")
    ] = None,
    certificate: Annotated[
        Path | None, Option(metavar="FILE.pem", help="Serve HTTPS with this certificate and private key.")
    ] = None,
    threshold: common.Threshold = None,
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="Rows like those to come, to name features and find 0/1 ones."),
    ] = None,
    guard: Annotated[
        bool, Option(help="Remember queries, and raise alerts on walks from a flagged row.")
    ] = True,
    block: Annotated[
        Literal["none", "known", "client", "all"],
        Option(
            help="What the guard also flags: nothing; known-bad rows; rows near those or near the same "
            "client's flagged rows; or near any client's. Any but none can add false positives."
        ),
    ] = "none",
    known_bad: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Remember its malicious rows for good. Repeatable.")
    ] = None,
    memory: Annotated[
        int, Option(metavar="ROWS", help="Flagged rows remembered, and as many passed.")
    ] = 100_000,
    reach: Annotated[
        float, Option(metavar="FACTOR", help="Scales how far the guard's suspicion goes.")
    ] = 1.0,
    period: Annotated[
        float, Option(metavar="SECONDS", help="The mean time between a pool's redraws.")
    ] = 3600,
    rate: Annotated[
        float | None,
        Option(metavar="ROWS", help="A client's rows per second; 0 is no limit.  [default: 1000 with keys]"),
    ] = None,
    max_rows: Annotated[int, Option(min=1, metavar="N", help="In one request.")] = 10_000,
    max_bytes: Annotated[int, Option(min=1, metavar="N", help="In one request.")] = 4 * 2**20,
    workers: Annotated[int, Option(min=1, max=256, metavar="N", help="Processes. Over 1 needs --redis.")] = 1,
    redis: Annotated[
        str | None,
        Option(metavar="URL", envvar="REDAN_REDIS", help="Share state between workers and machines."),
    ] = None,
    check_every: Annotated[
        float, Option(metavar="SECONDS", help="Between checks of the model's integrity.")
    ] = 5,
    label: common.Label = None,
    malicious: common.Malicious = None,
    benign: common.Benign = None,
    zeros: common.Zeros = None,
    rounds: common.Rounds = None,
    precision: Annotated[
        Literal["float32", "float64"] | None,
        Option(help="The type in which the model gets a request's numbers.  [default: float64]"),
    ] = None,
    unset: common.Unset = None,
    trust_pickle: common.TrustPickle = False,
    jobs: Annotated[int, Option(min=1, metavar="N", help="Model threads per worker.")] = 1,
) -> None:
    """Serve a model over HTTP, behind a guard that notices probing."""
    keywords = keywords_of(locals())
    api.serve(
        ready=lambda url, model: print(model.announcement(url), file=sys.stderr, flush=True), **keywords
    )
