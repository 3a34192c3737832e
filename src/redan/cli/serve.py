import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from redan.cli import common
from redan.core.text import counted, printable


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
        Option(metavar="FILE", help="Rows like those to come, for the features' names and kinds."),
    ] = None,
    guard: Annotated[bool, Option(help="Remember queries, and flag walks from a flagged row.")] = True,
    known_bad: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Flag its malicious rows and those near. Repeatable.")
    ] = None,
    memory: Annotated[int, Option(metavar="ROWS", help="The guard's memory, for each verdict.")] = 100_000,
    reach: Annotated[
        float, Option(metavar="FACTOR", help="Scales how far the guard's suspicion goes.")
    ] = 1.0,
    period: Annotated[float, Option(metavar="SECONDS", help="The mean time between a pool's moves.")] = 3600,
    rate: Annotated[
        float | None,
        Option(metavar="ROWS", help="A client's rows a second; 0 is no limit.  [default: 1000 with keys]"),
    ] = None,
    max_rows: Annotated[int, Option(min=1, metavar="N", help="In one request.")] = 10_000,
    max_bytes: Annotated[int, Option(min=1, metavar="N", help="In one request.")] = 4 * 2**20,
    workers: Annotated[int, Option(min=1, max=256, metavar="N", help="Processes. More need --redis.")] = 1,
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
    trust_pickle: common.TrustPickle = False,
    jobs: Annotated[int, Option(min=1, metavar="N", help="Threads of the model's library, a worker.")] = 1,
) -> None:
    """Serve a model over HTTP, behind a guard that notices probing."""
    from redan.core.errors import require

    for library in ("fastapi", "uvicorn", "httptools", "msgspec", "prometheus_client"):
        require(library, "redan serve")
    from redan.models.detector import Options
    from redan.service import server
    from redan.service.gate import Keys
    from redan.service.settings import ServiceSettings
    from redan.stateful import GuardSettings

    labels = common.labels_of(label, malicious, benign)
    settings = ServiceSettings(
        model,
        Options(
            malicious=labels.malicious,
            benign=labels.benign,
            zeros=zeros,
            trust_pickle=trust_pickle,
            jobs=jobs,
        ),
        threshold,
        data,
        tuple(known_bad or ()),
        labels,
        GuardSettings(memory=memory, reach=reach, period=period) if guard else None,
        host,
        port,
        certificate,
        Keys.read(api_keys),
        rate,
        max_rows,
        max_bytes,
        workers,
        redis,
        check_every,
    )

    def announce(facts: dict[str, Any]) -> None:
        assumed = " (assumed: the model has none)" if facts["threshold_from"] == "assumed" else ""
        known = f", with {counted(facts['guard']['preloaded'], 'known-bad row')}" if known_bad else ""
        keys = len(settings.keys.clients)
        lines = [
            f"Serving {facts['model']} at {facts['url']}/v1/predict; see {facts['url']}/docs.",
            f"It reads {counted(facts['features'], 'feature')} and flags scores above "
            f"{facts['threshold']:.6g}{assumed}. The guard is {'on' if guard else 'off'}{known}.",
            f"It accepts {counted(keys, 'API key')}."
            if keys
            else "It needs no key, and answers only this machine.",
            *facts["notes"],
        ]
        print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)

    server.serve(settings, announce)
