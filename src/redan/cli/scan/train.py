from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from redan.cli.common import Benign, Jobs, Label, Seed, labels_of, progress_bar, say
from redan.core.text import counted, percent

if TYPE_CHECKING:
    from redan.scan.detector import ScanDetector
    from redan.scan.training import Figures

Logs = Annotated[
    list[Path] | None,
    Argument(metavar="LOG", help="Zeek, Argus or TON_IoT logs.  [default: simulated traffic]"),
]
ScanLabel = Annotated[list[str] | None, Option(metavar="VALUE", help="A scan's label. Repeatable.")]


def train(
    out: Annotated[Path, Option(metavar="FILE.redan", help="Where to save the detector.")],
    logs: Logs = None,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="KIND",
            help="trees, xgboost, mlp or cnn. Repeat it to compare; the best is saved.  [default: trees]",
        ),
    ] = None,
    plain: Annotated[
        bool,
        Option("--plain", help="The paper's detector: each record is judged alone, with no long memory."),
    ] = False,
    split: Annotated[Literal["time", "random"], Option(help="How records are held out.")] = "time",
    label: Label = None,
    malicious: ScanLabel = None,
    benign: Benign = None,
    seed: Seed = 0,
    jobs: Jobs = None,
) -> None:
    """Train a port-scan detector for `redan watch`, and judge it."""
    from redan.core.atomic import check_outputs
    from redan.core.threads import thread_count
    from redan.scan import training
    from redan.scan.learners import learner
    from redan.scan.logs import log_files

    kinds = list(dict.fromkeys(model or ["trees"]))
    check_outputs(out, inputs=log_files(logs or []))
    for kind in kinds:
        learner(kind)
    judged = []
    with progress_bar() as progress:
        progress("Reading the logs" if logs else "Simulating traffic", 0, 1)
        if logs:
            corpus = training.from_logs(logs, labels_of(label, malicious, benign), seed, split)
        else:
            corpus = training.simulated(seed=seed, split=split)
        for done, kind in enumerate(kinds):
            progress("Training", done, len(kinds))
            detector = training.fit(corpus, kind, hardened=not plain, seed=seed, jobs=thread_count(jobs))
            judged.append((detector, training.judge(detector, corpus)))
    best, figures = min(judged, key=lambda pair: corpus.rows[1].loss(pair[0].classifier))
    best.save(out)
    benign_count, scans = (int((corpus.records["label"] == value).sum()) for value in (0, 1))
    how = "The latest quarter" if split == "time" else "A random quarter, whose windows overlap the rest's,"
    say(
        *corpus.notes,
        f"{counted(benign_count, 'benign record')} and {counted(scans, 'probe')}. {how} of each is held out.",
        "",
        *_table(judged),
        "",
        "F1 is the classifier's, on held-out records. Live detection is the share of probes that raise an",
        "alarm in fresh simulated scans. None of those scans adapts.",
        *_doubts(best, figures),
        f"Saved {out}: {best.title}. Run it with `redan watch`, and attack it with `redan scan audit`.",
    )


def _doubts(detector: "ScanDetector", figures: "Figures") -> list[str]:
    """Plain words for a detector that learnt little, since it is saved all the same."""
    held = figures.held_out
    if 2 * held.caught >= held.malicious and 2 * figures.scans_caught >= figures.scans:
        return []
    rest = "Its long memory still works" if detector.limits else "Do not rely on this detector"
    return [
        f"Warning: the classifier flags {held.caught:,} of {counted(held.malicious, 'held-out probe')}. "
        f"{rest}: it catches {figures.scans_caught} of {figures.scans} simulated scans.",
        "The log's scans may be too few or too alike, or some may be labelled benign. Check the labels.",
    ]


def _table(judged: "list[tuple[ScanDetector, Figures]]") -> list[str]:
    from redan.report.document import Table
    from redan.report.text import lines

    head = ("model", "F1", "live detection", "scans caught", "benign sources alarmed", "flows/s", "size")
    rows = []
    for detector, figures in judged:
        rows.append(
            (
                detector.description,
                f"{figures.held_out.f1:.4f}",
                percent(figures.live_detection),
                f"{figures.scans_caught} of {figures.scans}",
                f"{figures.false_alerts:,} of {figures.benign_sources:,}",
                f"{round(figures.flows_per_second, -3):,.0f}",
                f"{figures.size / 1000:,.0f} kB",
            )
        )
    return lines([Table(head, rows)])
