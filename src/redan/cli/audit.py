"""`redan audit`: the cost of evading a model, with proofs."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from typer import Exit, Option

from redan import api
from redan.cli import common
from redan.cli.common import keywords_of, progress_bar, report_line, say
from redan.core.startup import ReaderGone


def audit(
    model: common.ModelOrUrl,
    data: common.DataFiles,
    rules: common.RulesFile = None,
    budget: common.Budget = None,
    threshold: common.Threshold = None,
    fpr: Annotated[
        float | None,
        Option(metavar="F", help="Take the lowest threshold with at most this share of false positives."),
    ] = None,
    access: Annotated[
        str, Option(metavar="KIND", help="What the attacker sees: full, scores, labels or transfer.")
    ] = "full",
    queries: Annotated[
        int | None,
        Option(metavar="N", help="With limited access, the queries a row.  [default: 100; transfer, 0]"),
    ] = None,
    fingerprint: Annotated[
        bool,
        Option("--fingerprint", help="Spend 10,000 more queries on whether the model moves, and how often."),
    ] = False,
    guard: Annotated[
        bool, Option("--guard", help="Attack the model behind the guard of `redan serve`, for labels.")
    ] = False,
    block: Annotated[
        Literal["none", "known", "client", "all"],
        Option(help="With --guard: which suspected rows it flags. By default it only alerts."),
    ] = "none",
    attack: Annotated[
        str | None, Option(metavar="NAME", help="Run a published attack in place of the search.")
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Audit a seeded sample of N malicious rows.")
    ] = None,
    require: Annotated[
        float | None, Option(metavar="FRACTION", help="Exit with 1 unless this share is proven caught.")
    ] = None,
    require_detected: Annotated[
        float | None, Option(metavar="FRACTION", help="Exit with 1 unless this share is flagged unedited.")
    ] = None,
    require_fpr: Annotated[
        float | None, Option(metavar="FRACTION", help="Exit with 1 if more of the benign rows are flagged.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="DIR", help="Exit with 1 if clearly worse than this earlier audit.")
    ] = None,
    tolerance: Annotated[
        float, Option(metavar="POINTS", help="The percentage points that may be lost against the baseline.")
    ] = 0.0,
    time_limit: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Stop searching then, and leave the undecided rows open."),
    ] = None,
    effort: Annotated[float, Option(metavar="FACTOR", help="Multiplies the work that a row may take.")] = 1.0,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Write result.json, rows.jsonl and report.html here. A stopped run resumes."
        ),
    ] = None,
    label: common.Label = None,
    malicious: common.Malicious = None,
    benign: common.Benign = None,
    family: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Break the results down by this column, which is no feature."),
    ] = None,
    seed: common.Seed = 0,
    jobs: common.Jobs = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Search on the Dask cluster that has this scheduler.")
    ] = None,
    trust_pickle: common.TrustPickle = False,
    zeros: common.Zeros = None,
    rounds: common.Rounds = None,
    objective: common.Objective = None,
    base_score: common.BaseScore = None,
    precision: common.Precision = None,
    unset: common.Unset = None,
    index_base: common.IndexBase = None,
    rate: common.QueryRate = 500,
    timeout: common.QueryTimeout = 10,
    max_queries: common.MaxQueries = 50_000,
) -> None:
    """Find each malicious row's cheapest evasion, with a proof."""
    keywords = keywords_of(locals(), "model", "data")
    from redan.auditor.journal import journals_in

    with progress_bar() as progress:
        try:
            result = api.audit(model, data, progress=progress, **keywords)
        except KeyboardInterrupt:
            if out is not None and journals_in(out):
                print("Stopped. The same command goes on from the work that is finished.", file=sys.stderr)
            raise
    # A failed gate exits with 1 even if `head` or `grep -q` has stopped reading.
    with suppress(ReaderGone):
        say(*result.lines())
        if out is None:
            say("", "Add --out DIR for every row's edits, and a report.")
        else:
            say(report_line(out))
    if not result.passed:
        raise Exit(1)
