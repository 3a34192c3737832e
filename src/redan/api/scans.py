"""`redan scan train`, `scan audit`, `scan harden` and `scan lab` as functions."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from redan.api.arguments import LabelValues, PathLike, label_texts, paths_in
from redan.core.errors import InputError
from redan.core.output_kinds import SCAN_DETECTOR, result_outputs
from redan.core.outputs import Output, atomic_write, check_outputs
from redan.core.progress import Progress, no_progress
from redan.core.threads import thread_count
from redan.data import Labels
from redan.data.flows.mapping import read_mapping
from redan.report import folder
from redan.report.commands import flags, path_of
from redan.report.displayable import Displayable
from redan.report.document import Document
from redan.scan.detector import ScanDetector, open_detector
from redan.scan.logs import Paths, log_files

# Training and views are imported where they are used, so that a command loads only its own.
if TYPE_CHECKING:
    from redan.scan.evaluation.audit import ScanSettings
    from redan.scan.evaluation.record import ScanAuditRecord, ScanHardeningRecord
    from redan.scan.lab.record import LabRecord
    from redan.scan.training import DetectorMetrics, ScanCorpus
    from redan.scan.training.view import ScanTraining

RecordT = TypeVar("RecordT")
_LAB_EXPERIMENTS = ("records", "nmap", "agent")


@dataclass(frozen=True, repr=False)
class ScanResult(Displayable, Generic[RecordT]):
    """The result of `scan_audit`, `scan_harden` or `scan_lab`."""

    # The detector that was judged.
    detector: ScanDetector
    # The contents of result.json.
    record: RecordT
    _view: Callable[[RecordT], Document]

    def document(self) -> Document:
        return self._view(self.record)


def scan_train(
    logs: Paths = (),
    *,
    out: PathLike | None = None,
    model: str | Iterable[str] = "trees",
    plain: bool = False,
    split: Literal["time", "random"] = "time",
    columns: PathLike | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> "ScanTraining":
    """Train a port-scan detector, and judge it on held-out records.

    One that learnt from logs is compared with the default, which is kept in its place if that does better.

    Args:
        logs: Connection logs, or folders of them. With none, the traffic is simulated.
        out: Where to save the detector.
        model: The kind of classifier: "trees", "xgboost", "mlp" or "cnn". Of several, the best is kept.
        plain: Judge each record alone, with no long memory, as in the paper
            "Adversarial RL for Port-Scan Evasion".
        split: Whether the latest records are held out, or a random share.
        columns: A TOML file that maps the columns of a log that is not recognised.
        label: The label column, where it is not recognised automatically.
        malicious: The labels of scans.
        benign: The labels of benign records.
        seed: One seed gives one result.
        jobs: The threads to use. By default, every core.
        progress: Called with the name of a stage, the steps done and the steps in all.
    """
    from redan.scan import training
    from redan.scan.training.learners import learner
    from redan.scan.training.view import ScanTraining

    kinds = list(dict.fromkeys(label_texts(model))) or ["trees"]
    for kind in kinds:
        learner(kind)
    if split not in ("time", "random"):
        raise InputError(f"--split is {split!r}. Give 'time' or 'random'.")
    if out is not None:
        check_outputs(Output(Path(out), SCAN_DETECTOR), inputs=log_files(logs))
    corpus = _corpus(
        logs, columns, Labels(label, label_texts(malicious), label_texts(benign)), seed, split, progress
    )
    candidates = []
    for done, kind in enumerate(kinds):
        progress("Training", done, len(kinds))
        detector = training.fit(corpus, kind, hardened=not plain, seed=seed, jobs=thread_count(jobs))
        candidates.append((detector, training.judge(detector, corpus)))
    eligible, default = candidates, None
    if logs and not plain:
        default = _default_beside(candidates[0][0], corpus, thread_count(jobs), progress)
        eligible = [pair for pair in candidates if not pair[1].is_worse_than(default[1])] or [default]
    best, metrics = min(eligible, key=lambda pair: corpus.rows.validation.loss(pair[0].classifier))
    if out is not None:
        best.save(out)
    return ScanTraining(detector=best, metrics=metrics, candidates=candidates, corpus=corpus, default=default)


def scan_audit(
    model: ScanDetector | PathLike,
    *,
    out: PathLike | None = None,
    ports: int = 1000,
    sources: int | Sequence[int] | None = None,
    agent: str | Iterable[str] | None = None,
    visibility: str | Iterable[str] | None = None,
    weight: float = 1.0,
    episodes: int | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> ScanResult["ScanAuditRecord"]:
    """Count the ports that adaptive scanners resolve before a detector's first alarm. No packet is sent.

    Args:
        model: A scan detector, or the path of its file.
        out: A folder for result.json and report.html.
        ports: The ports in one scan.
        sources: Each number of addresses that share a scan. By default, 1 and 8.
        agent: The paper's agents to train: "dqn", which is the default, "double-dqn" or "bandit".
        visibility: The features that they see: "black", which is the default, "gray" or "white".
        weight: Of delay in the paper's reward.
        episodes: Of each learning scanner; 0 leaves them out. By default 500, if their libraries are
            installed.
        seed: One seed gives one result.
        progress: Called with the name of a stage, the steps done and the steps in all.
    """
    from redan.scan.evaluation import audit, audit_view

    settings = _settings(ports, sources, episodes, seed)
    if out is not None:
        check_outputs(*result_outputs(out, "scan-audit"), inputs=paths_in(model))
    detector = _as_scan_detector(model)
    agents, visibilities = label_texts(agent), label_texts(visibility)
    record = audit.audit(detector, settings, agents, visibilities, weight=weight, progress=progress)
    record["command"] = [
        *("redan", "scan", "audit", path_of(model) or "MODEL"),
        *flags(ports=ports, sources=sources, agent=agents, visibility=visibilities, weight=weight),
        *flags(episodes=settings.agent_episodes, seed=seed),
    ]
    if out is not None:
        folder.save(out, record, audit_view.document(record))
    return ScanResult(detector, record, audit_view.document)


def scan_harden(
    logs: Paths = (),
    *,
    out: PathLike | None = None,
    report: PathLike | None = None,
    model: str = "trees",
    rounds: int = 3,
    ports: int = 1000,
    sources: int | Sequence[int] | None = None,
    episodes: int | None = None,
    columns: PathLike | None = None,
    label: str | None = None,
    malicious: LabelValues = None,
    benign: LabelValues = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> ScanResult["ScanHardeningRecord"]:
    """Train a port-scan detector against adaptive scanners, and let fresh ones judge each of its parts.

    Args:
        logs: Connection logs, or folders of them. With none, the traffic is simulated.
        out: Where to save the detector.
        report: A folder for result.json and report.html.
        model: The kind of classifier: "trees", "xgboost", "mlp" or "cnn".
        rounds: Of retraining against scanners.
        ports: The ports in one scan.
        sources: Each number of addresses that share a scan. By default, 1 and 8.
        episodes: Of each learning scanner; 0 leaves them out. By default 500, if their libraries are
            installed.
        columns: A TOML file that maps the columns of a log that is not recognised.
        label: The label column, where it is not recognised automatically.
        malicious: The labels of scans.
        benign: The labels of benign records.
        seed: One seed gives one result.
        jobs: The threads to use. By default, every core.
        progress: Called with the name of a stage, the steps done and the steps in all.
    """
    from redan.scan import training
    from redan.scan.evaluation import harden, harden_view
    from redan.scan.training.learners import learner

    learner(model)
    settings = _settings(ports, sources, episodes, seed)
    if rounds < 0:
        raise InputError(f"--rounds is {rounds}. Give 0 or more.")
    model_outputs = [] if out is None else [Output(Path(out), SCAN_DETECTOR)]
    report_outputs = [] if report is None else result_outputs(report, "scan-hardening")
    check_outputs(*model_outputs, *report_outputs, inputs=log_files(logs))
    labels = Labels(label, label_texts(malicious), label_texts(benign))
    corpus = _corpus(logs, columns, labels, seed, "time", progress)
    if logs:
        trained = training.fit(corpus, model, seed=seed, jobs=thread_count(jobs))
        _, default = _default_beside(trained, corpus, thread_count(jobs), progress)
        if training.judge(trained, corpus).is_worse_than(default):
            note = f"Learning from {corpus.origin} does worse than the default, so all traffic is simulated."
            corpus = replace(training.simulate(seed=seed), notes=(note,))
    detector, record = harden.harden(corpus, model, settings, rounds, thread_count(jobs), progress)
    record["out"] = path_of(out) or "MODEL"
    record["command"] = [
        *("redan", "scan", "harden", *(str(path_of(log)) for log in paths_in(logs))),
        *flags(out=record["out"], model=model, rounds=rounds, ports=ports, sources=sources),
        *flags(
            episodes=settings.agent_episodes, label=label, malicious=labels.malicious, benign=labels.benign
        ),
        *flags(columns=path_of(columns), seed=seed),
    ]
    with atomic_write(*model_outputs, *report_outputs) as files:
        if out is not None:
            files[0].write(detector.pack())
        if report is not None:
            page_file, record_file = files[-2:]
            folder.dump(page_file, record_file, record, harden_view.document(record))
    return ScanResult(detector, record, harden_view.document)


def scan_lab(
    model: ScanDetector | PathLike | None = None,
    *,
    only: str | Iterable[str] | None = None,
    timing: int | Sequence[int] | None = None,
    episodes: int = 2,
    out: PathLike | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> ScanResult["LabRecord"]:
    """Test a scan detector with real probes, between two network namespaces that reach nothing else.

    Args:
        model: A scan detector, or the path of its file. By default, one trained on simulated traffic.
        only: The experiments to run: "records", "nmap" or "agent". By default, all.
        timing: nmap's timings, from 0 to 5; by default 2 to 5. Every type of scan runs at the quickest, and a
            SYN scan at each.
        episodes: The agent's, of about a minute each.
        out: A folder for result.json and report.html.
        seed: Of the target's ports and of the agent.
        progress: Called with the name of a stage, the steps done and the steps in all.
    """
    from redan.scan import training
    from redan.scan.lab.checks import TIMINGS, run_lab
    from redan.scan.lab.view import document

    experiments = label_texts(only)
    timings = [timing] if isinstance(timing, int) else timing or (2, 3, 4, 5)
    if unknown := [name for name in experiments if name not in _LAB_EXPERIMENTS]:
        raise InputError(f"--only is {unknown[0]!r}. Give {', '.join(_LAB_EXPERIMENTS)}.")
    if not TIMINGS.keys() >= set(timings):
        raise InputError(f"--timing is {timing!r}. Give numbers from 0 to 5.")
    if episodes < 1:
        raise InputError(f"--episodes is {episodes}. Give 1 or more.")
    if out is not None:
        check_outputs(*result_outputs(out, "scan-lab"), inputs=paths_in(model))
    if model is None:
        progress("Training on simulated traffic", 0, 1)
        detector = training.fit(training.simulate(seed=seed), seed=seed)
    else:
        detector = _as_scan_detector(model)
    record = run_lab(
        detector,
        experiments=experiments or _LAB_EXPERIMENTS,
        timings=timings,
        episodes=episodes,
        seed=seed,
        progress=progress,
    )
    record["command"] = [
        *("redan", "scan", "lab"),
        *([] if model is None else [path_of(model) or "MODEL"]),
        *flags(only=experiments, timing=timing, episodes=episodes, seed=seed),
    ]
    if out is not None:
        folder.save(out, record, document(record))
    return ScanResult(detector, record, document)


def _corpus(
    logs: Paths,
    columns: PathLike | None,
    labels: Labels,
    seed: int,
    split: Literal["time", "random"],
    progress: Progress,
) -> "ScanCorpus":
    from redan.scan import training

    if not logs:
        progress("Simulating traffic", 0, 1)
        return training.simulate(seed=seed, split=split)
    progress("Reading the logs", 0, 1)
    sensor = None if columns is None else read_mapping(Path(columns))
    return training.from_logs(logs, labels, seed=seed, split=split, sensor=sensor)


def _default_beside(
    detector: ScanDetector, corpus: "ScanCorpus", jobs: int, progress: Progress
) -> tuple[ScanDetector, "DetectorMetrics"]:
    """The detector from simulated traffic, and how it does on the `corpus` that `detector` learnt from."""
    from redan.scan import training

    progress("Training the default, to compare", 0, 1)
    default = training.fit(training.simulate(seed=corpus.seed), seed=corpus.seed, jobs=jobs)
    # With one secret, two detectors differ by their classifiers alone.
    default = replace(default, secret=detector.secret)
    return default, training.judge(default, corpus)


def _settings(
    ports: int, sources: int | Sequence[int] | None, episodes: int | None, seed: int
) -> "ScanSettings":
    from redan.scan.evaluation.audit import ScanSettings

    counts = [sources] if isinstance(sources, int) else sources or ScanSettings.sources
    return ScanSettings(ports=ports, sources=counts, episodes=episodes, seed=seed)


def _as_scan_detector(model: ScanDetector | PathLike) -> ScanDetector:
    return open_detector(model) if isinstance(model, str | os.PathLike) else model
