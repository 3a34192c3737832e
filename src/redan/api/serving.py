"""`redan.guard` and `redan.serve`: a model behind the stateful defense, in Python or over HTTP."""

import os
import threading
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from redan.api.arguments import LabelValues, PathLike, label_texts, model_options
from redan.core.errors import InputError, require
from redan.data import Labels
from redan.models.detector import Options, Precision, Rounds, Unset, Zeros
from redan.stateful import Block, GuardSettings
from redan.stateful.guarded import Guarded

if TYPE_CHECKING:
    from redan.service.served_model import ModelSummary


def guard(
    model: object,
    *,
    block: Block = "none",
    threshold: float | None = None,
    known_bad: object = None,
    memory: int = 100_000,
    reach: float = 1.0,
    period: float = 3600.0,
    secret: str | bytes | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    trust_pickle: bool = False,
    zeros: Zeros | None = None,
    rounds: Rounds | None = None,
) -> Guarded:
    """Put a detector behind the guard, which notices rows that have walked away from a flagged one.

    Args:
        model: A fitted object, a path, or a function from a batch of rows to scores.
        block: Which rows to flag although the model passes them. With "none" the guard only raises alerts,
            and verdicts are the model's. "known" flags exact copies of known-bad rows. "client" also flags
            rows near those, or near a flagged row of the same client. "all" also flags rows near another
            client's. Any but "none" can add false positives.
        threshold: Scores above this are flagged. By default it is the model's own.
        known_bad: Rows to remember as malicious for good, in any container that `predict` takes.
        memory: The most flagged rows that are remembered, and the most passed ones. With `block="client"`
            that is for each client, and no client is ever forgotten.
        reach: Scales the distance within which a row is suspected, from 0 to 4.
        period: The mean number of seconds between two redraws of a moving-target pool.
        secret: Keys the guard's sketches and a pool's draws. By default it is random.
        malicious: The model's classes that are malicious, where their labels do not say.
        benign: The model's classes that are benign, likewise.
        trust_pickle: Whether to open a pickled model, which can run any code.
        zeros: Whether an XGBoost model reads a zero as "missing" or as a "value".
        rounds: Whether a booster file is used up to its "best" round, or with "all".

    Returns:
        An object whose `predict(X, client)` gives verdicts, and whose `answer(X, client)` adds alerts for
        your log. `redan.audit` can measure it.
    """
    labels = Labels(malicious=label_texts(malicious), benign=label_texts(benign))
    # The model is not opened until rows come, but a wrong option is refused now.
    chosen = Options(threshold=threshold, zeros=zeros, rounds=rounds)
    options_for = partial(model_options, labels=labels, chosen=chosen, trust_pickle=trust_pickle, jobs=1)
    settings = GuardSettings(block=block, memory=memory, reach=reach, period=period)
    guarded = Guarded(model, options_for, settings, secret.encode() if isinstance(secret, str) else secret)
    if known_bad is not None:
        guarded.preload(known_bad)
    return guarded


def serve(
    model: PathLike,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    api_keys: PathLike | None = None,
    certificate: PathLike | None = None,
    threshold: float | None = None,
    data: PathLike | None = None,
    guard: bool = True,
    block: Block = "none",
    known_bad: PathLike | Iterable[PathLike] | None = None,
    memory: int = 100_000,
    reach: float = 1.0,
    period: float = 3600.0,
    rate: float | None = None,
    max_rows: int = 10_000,
    max_bytes: int = 4 * 2**20,
    workers: int = 1,
    redis: str | None = None,
    check_every: float = 5.0,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    zeros: Zeros | None = None,
    rounds: Rounds | None = None,
    precision: Precision | None = None,
    unset: Unset | None = None,
    trust_pickle: bool = False,
    jobs: int = 1,
    ready: "Callable[[str, ModelSummary], None] | None" = None,
    stop: threading.Event | None = None,
) -> None:
    """Serve a model over HTTP until SIGINT, SIGTERM or `stop`, with a JSON log on standard output.

    Args:
        model: The path of the model's file.
        port: The port to listen on. 0 takes any free one.
        host: The address to listen on. Any but loopback needs API keys.
        api_keys: A file of clients' keys, one a line. Those in $REDAN_API_KEYS are accepted too.
        certificate: A PEM file with a certificate and its private key, to serve HTTPS.
        threshold: Scores above this are flagged. By default it is the model's own.
        data: A file of rows like those to come, which shows the features' names and kinds.
        guard: Whether to remember queries, and raise alerts on walks from a flagged row.
        block: Which rows the guard flags although the model passes them, as in `redan.guard`.
        known_bad: Files whose malicious rows the guard remembers for good.
        memory: The most flagged rows that the guard remembers, and the most passed ones.
        reach: Scales the distance within which a row is suspected, from 0 to 4.
        period: The mean number of seconds between two redraws of a moving-target pool.
        rate: A client's rows per second, or 0 for no limit. By default it is 1,000 if there are keys.
        max_rows: The most rows in one request.
        max_bytes: The most bytes in one request.
        workers: The number of processes. More than one need `redis`, and a script's `__main__` check.
        redis: The URL of a Redis through which workers and machines share their state.
        check_every: The seconds between checks of the model's integrity.
        label: The label column of `data` and `known_bad`, where it is not recognised.
        malicious: The labels, of those files and of the model, that are malicious.
        benign: The labels that are benign.
        zeros: Whether an XGBoost model reads a zero as "missing" or as a "value".
        rounds: Whether a booster file is used up to its "best" round, or with "all".
        precision: Whether the model gets a request's numbers as "float32" or, by default, "float64".
        unset: Whether the unset fields of a Zeek record are "missing" or "zero".
        trust_pickle: Whether to open a pickled model, which can run any code.
        jobs: The threads of the model's library, in each worker.
        ready: Is called with the service's URL and a summary of the model, once requests can be sent.
        stop: Stops the service when it is set, for a caller that runs this in a thread.
    """
    for library in ("fastapi", "uvicorn", "httptools", "msgspec", "prometheus_client"):
        require(library, "redan serve")
    from redan.service.auth import ApiKeys
    from redan.service.server import run_service
    from redan.service.settings import ServiceSettings

    if not isinstance(model, str | os.PathLike):
        raise InputError("A service loads its model from a file. Save the model, and give its path.")
    if block != "none" and not guard:
        raise InputError("--block says what the guard flags. Leave the guard on.")
    labels = Labels(label, malicious=label_texts(malicious), benign=label_texts(benign))
    known_bad_files = [known_bad] if isinstance(known_bad, str | os.PathLike) else known_bad or ()
    chosen = Options(threshold=threshold, zeros=zeros, rounds=rounds, precision=precision, unset=unset)
    settings = ServiceSettings(
        model=Path(model),
        options=model_options(None, labels, chosen, trust_pickle, jobs),
        data=_optional_path(data),
        known_bad=tuple(map(Path, known_bad_files)),
        labels=labels,
        guard=GuardSettings(block=block, memory=memory, reach=reach, period=period) if guard else None,
        host=host,
        port=port,
        certificate=_optional_path(certificate),
        keys=ApiKeys.read(_optional_path(api_keys)),
        rate=rate,
        max_rows=max_rows,
        max_bytes=max_bytes,
        workers=workers,
        redis=redis,
        check_every=check_every,
    )
    run_service(settings, ready, stop or threading.Event())


def _optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
