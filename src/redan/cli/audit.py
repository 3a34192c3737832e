from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from redan.cli import common
from redan.cli.common import progress_bar, say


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
        int | None, Option(metavar="N", help="With limited access, the queries a row (100; transfer 0).")
    ] = None,
    fingerprint: Annotated[
        bool,
        Option("--fingerprint", help="Spend 10,000 more queries on whether the model moves, and how often."),
    ] = False,
    attack: Annotated[
        str | None, Option(metavar="NAME", help="Run a published attack in place of the search.")
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Audit a seeded sample of N malicious rows.")
    ] = None,
    require: Annotated[
        float | None, Option(metavar="FRACTION", help="Exit with 1 unless this share is proven caught.")
    ] = None,
    effort: Annotated[float, Option(metavar="FACTOR", help="Multiplies the work that a row may take.")] = 1.0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write result.json, rows.jsonl and report.html here.")
    ] = None,
    label: common.Label = None,
    malicious: common.Malicious = None,
    benign: common.Benign = None,
    seed: common.Seed = 0,
    jobs: common.Jobs = None,
    trust_pickle: common.TrustPickle = False,
    zeros: common.Zeros = None,
    index_base: common.IndexBase = None,
    rate: common.QueryRate = 500,
    timeout: common.QueryTimeout = 10,
    max_queries: common.MaxQueries = 50_000,
) -> None:
    """Find the cheapest evasion of each malicious row, with its proof."""
    keywords = {name: value for name, value in locals().items() if name not in ("model", "data")}
    from redan import api
    from redan.auditor.result import FILES
    from redan.core.atomic import check_outputs
    from redan.report.terminal import audit_lines

    if out is not None:
        check_outputs(*(out / name for name in FILES), inputs=(Path(model), *data))
    with progress_bar() as progress:
        result = api.audit(model, data, progress=progress, **keywords)
    say(*audit_lines(result.record))
    if out is None:
        say("", "Add --out DIR for every row's edits, and a report.")
    else:
        say(f"{'Report':<14}{out / 'report.html'}")
    if not result.passed:
        raise Exit(1)


def report(folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of an audit.")]) -> None:
    """Show a saved result again, and rebuild its report.html."""
    from jinja2 import UndefinedError

    from redan.auditor.result import Result
    from redan.core.atomic import replacing
    from redan.core.errors import InputError
    from redan.report.html import audit_page
    from redan.report.terminal import audit_lines

    result = Result.load(folder)
    try:
        lines, html = audit_lines(result.record), audit_page(result.record)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, UndefinedError) as error:
        raise InputError(f"{folder / 'result.json'} is damaged ({error!r}). Run the audit again.") from error
    with replacing(folder / "report.html") as (page,):
        page.write_text(html, encoding="utf-8")
    say(*lines, f"{'Report':<14}{folder / 'report.html'}")
