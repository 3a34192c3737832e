from pathlib import Path
from typing import Annotated

from typer import Option

from redan.cli.common import (
    Benign,
    Jobs,
    Label,
    ReportFolder,
    Seed,
    labels_of,
    progress_bar,
    report_line,
    say,
)
from redan.cli.scan.audit import Episodes, Ports, Sources
from redan.cli.scan.train import Logs, ScanLabel


def harden(
    out: Annotated[Path, Option(metavar="FILE.redan", help="Where to save the detector.")],
    logs: Logs = None,
    report: ReportFolder = None,
    model: Annotated[str, Option(metavar="KIND", help="trees, xgboost, mlp or cnn.")] = "trees",
    rounds: Annotated[int, Option(min=0, max=20, metavar="N", help="Of retraining against scanners.")] = 3,
    ports: Ports = 1000,
    sources: Sources = None,
    episodes: Episodes = None,
    label: Label = None,
    malicious: ScanLabel = None,
    benign: Benign = None,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Train a detector against adaptive scanners.

    Fresh scanners judge it, and show what each part buys.
    """
    from redan.core.atomic import check_outputs, replacing
    from redan.core.threads import thread_count
    from redan.report.commands import flags, path_of
    from redan.report.folder import FILES, write
    from redan.scan import harden, harden_view, training
    from redan.scan.audit import Trial
    from redan.scan.learners import learner
    from redan.scan.logs import log_files

    outputs = [out, *(report / name for name in FILES if report is not None)]
    check_outputs(*outputs, inputs=log_files(logs or []))
    learner(model)
    trial = Trial(ports, sources or (1, 8), episodes, seed)
    with progress_bar() as progress:
        progress("Reading the logs" if logs else "Simulating traffic", 0, 1)
        labels = labels_of(label, malicious, benign)
        corpus = training.from_logs(logs, labels, seed) if logs else training.simulated(seed=seed)
        detector, record = harden.harden(corpus, model, trial, rounds, thread_count(jobs), progress)
    record["out"] = path_of(out)
    record["command"] = [
        *("redan", "scan", "harden", *map(path_of, logs or ())),
        *flags(out=record["out"], model=model, rounds=rounds, ports=ports, sources=sources),
        *flags(episodes=trial.training, label=label, malicious=malicious, benign=benign, seed=seed),
    ]
    with replacing(*outputs) as (scratch, *pages):
        scratch.write_bytes(detector.pack())
        if pages:
            write(pages[0], pages[1], record, harden_view.document(record))
    say(*harden_view.lines(record), f"Saved {out}, the very detector judged above.")
    if report is not None:
        say(report_line(report))
