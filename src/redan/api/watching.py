"""`redan.api.watch`: a scan detector or a flow model on connection logs, and the delivery of its alerts."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, cast

from redan.api.arguments import LabelValues, PathLike, label_texts, model_options, paths_in
from redan.core import container
from redan.core.errors import InputError, require
from redan.core.output_kinds import ALERTS, starts_with
from redan.core.outputs import Output, OutputKind, atomic_write, check_outputs
from redan.data import Labels
from redan.data.flows.mapping import read_mapping
from redan.models.detector import Options, Precision, Rounds, Unset, Zeros
from redan.models.saved import SCAN_KIND
from redan.scan.alerting.alerts import ScanAlert
from redan.scan.alerting.ecs import to_ecs
from redan.scan.alerting.journal import LINE_START, AlertHistory, AppendedFile, receipt
from redan.scan.alerting.settings import read_settings
from redan.scan.alerting.state import StateFolder
from redan.scan.detector import ScanDetector, detector_from
from redan.scan.logs import Paths, log_files
from redan.scan.watch import Watcher

if TYPE_CHECKING:
    from redan.scan.flow_model import FlowModel


@dataclass(frozen=True)
class WatchResult:
    """The result of `watch`."""

    # The alerts, if neither `out` nor `on_alert` took them.
    alerts: Sequence[ScanAlert]
    # The alerts and digests, and those of them that an earlier run had delivered. Updates do not count.
    alert_count: int
    repeats: int
    connections: int
    # Sentences for the user about lines that were passed over, or records that came late.
    notes: Sequence[str]


def watch(
    model: object,
    logs: Paths,
    *,
    follow: bool = False,
    out: PathLike | None = None,
    settings: PathLike | Mapping[str, object] | None = None,
    state: PathLike | None = None,
    columns: PathLike | None = None,
    threshold: float | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    zeros: Zeros | None = None,
    rounds: Rounds | None = None,
    precision: Precision | None = None,
    unset: Unset | None = None,
    trust_pickle: bool = False,
    on_alert: Callable[[ScanAlert], object] | None = None,
    on_note: Callable[[str], object] | None = None,
    stop: Event | None = None,
) -> WatchResult:
    """Find the port scans in connection logs, or the sources that a flow model flags: one alert for each.

    Args:
        model: A scan detector or a model of single flows, or the path of its file.
        logs: Connection logs, or folders of them.
        follow: Keep reading one log as it grows and rotates, until `stop` is set.
        out: A file for the alerts, as lines of JSON. With `follow` they are appended, unless it has them
            already. Otherwise it replaces only the output of an earlier watch that was not followed.
        settings: A TOML file of home networks, allowed scanners and more, or a mapping with its keys.
        state: The folder from which `follow` resumes. By default it is `out` with ".state" added.
        columns: A TOML file that maps the columns of a log that is not recognised.
        threshold: For a flow model: flag scores above it. By default it is the model's own.
        malicious: The flow model's classes that are malicious, where their labels do not say.
        benign: Its classes that are benign, likewise.
        zeros: Whether an XGBoost model reads a zero as "missing" or as a "value".
        rounds: Whether a booster file is used up to its "best" round, or with "all".
        precision: Whether the flow model gets the log's numbers as "float32" or "float64".
        unset: Whether it gets the unset cells of a flow as "missing" or as "zero".
        trust_pickle: Whether to open a pickled model, which can run any code.
        on_alert: Called with each new alert, update and digest, in the format of `settings`.
        on_note: Called at the start with each sentence about the model's file, such as a repair.
        stop: Ends a watch that follows its log.
    """
    paths = paths_in(logs)
    if not paths:
        raise InputError("No log was given. Name a file or a folder, or give a list of them.")
    if follow and len(paths) > 1:
        raise InputError(f"--follow takes one log, not {len(paths)}. Name the live conn.log.")
    if state is not None and not follow:
        raise InputError("--state is where --follow resumes from. Give --follow too.")
    output = None
    if out is not None:
        kind = OutputKind("a file of alerts", starts_with(LINE_START)) if follow else ALERTS
        output = Output(Path(out), kind)
        inputs = [*paths_in(model), *paths_in(settings), *(paths if follow else log_files(paths))]
        check_outputs(output, inputs=inputs)
        state = f"{out}.state" if follow and state is None else state
    labels = Labels(malicious=label_texts(malicious), benign=label_texts(benign))
    chosen = Options(threshold=threshold, zeros=zeros, rounds=rounds, precision=precision, unset=unset)
    detector = _open(model, labels, chosen, trust_pickle)
    if isinstance(detector, ScanDetector):
        if on_note:
            for note in detector.notes:
                on_note(note)
    elif settings is None:
        settings = {}
    sensor = None if columns is None else read_mapping(Path(columns))
    watcher = Watcher(detector, None if settings is None else read_settings(settings), sensor)

    kept: list[ScanAlert] = []
    if on_alert is None and output is None:
        on_alert = kept.append
    sinks = [on_alert] if on_alert else []
    with ExitStack() as stack:
        appended = folder = None
        if output and follow:
            appended = stack.enter_context(closing(AppendedFile(output.path)))
            sinks.insert(0, appended.append)
        elif output:
            (file,) = stack.enter_context(atomic_write(output))
            sinks.insert(0, lambda line: file.write(json.dumps(line).encode() + b"\n"))
        if state is not None:
            folder = StateFolder(Path(state), appended)
            stack.callback(folder.journal.close)
        if follow and watcher.settings.metrics_port:
            require("prometheus_client", "metrics_port")
            from redan.scan.alerting.metrics import metrics_server

            address = (watcher.settings.metrics_host, watcher.settings.metrics_port)
            stack.enter_context(metrics_server(watcher, *address))
        journal = folder.journal if folder else None
        history = AlertHistory(chain.from_iterable(each.lines() for each in (appended, journal) if each))
        alert_count = repeats = 0
        for alert in watcher.follow(paths[0], stop, state=folder) if follow else watcher.read(paths):
            alert_count += alert["status"] != "closed"
            if earlier_id := history.earlier_id(alert):
                # The tracker holds this very alert, and will close it under the id that was delivered.
                alert["id"] = earlier_id
                repeats += alert["status"] != "closed"
                continue
            line = cast(ScanAlert, to_ecs(alert)) if watcher.settings.format == "ecs" else alert
            for deliver in sinks:
                deliver(line)
            if journal:
                journal.append(receipt(alert))
    return WatchResult(
        alerts=kept,
        alert_count=alert_count,
        repeats=repeats,
        connections=watcher.counts.records,
        notes=watcher.notes(),
    )


def _open(model: object, labels: Labels, chosen: Options, trust_pickle: bool) -> "ScanDetector | FlowModel":
    for path in filter(container.is_container_file, paths_in(model)):
        if (contents := container.unpack(path)).kind == SCAN_KIND:
            model = detector_from(contents, path)
    if not isinstance(model, ScanDetector):
        from redan.scan.flow_model import FlowModel

        return FlowModel(model, model_options(None, labels, chosen, trust_pickle, jobs=1))
    if chosen != Options() or labels != Labels():
        raise InputError(
            "--threshold and the other options of a flow model do not apply to a scan detector. "
            "Leave them out, and set the sensitivity in --settings."
        )
    return model
