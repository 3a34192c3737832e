"""The `redan` command. Its modules import little at the top, so that `--help` answers at once."""

import atexit
import gc
import sys
import traceback
from contextlib import suppress

import typer

from redan.cli import (
    audit,
    bitflip,
    compare,
    demo,
    flow_filter,
    harden,
    predict,
    protect,
    report,
    reproduce,
    rules,
    scan,
    serve,
    train,
    watch,
)
from redan.core.errors import InputError, ProofError
from redan.core.startup import ReaderGone, guard_standard_streams, tune_process
from redan.core.text import escape_controls

app = typer.Typer(
    help="What it costs to get past a machine-learning security detector, with proof. Start with: redan demo",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    train.train,
    predict.predict,
    rules.rules,
    audit.audit,
    harden.harden,
    bitflip.bitflip,
    protect.protect,
    compare.compare,
    report.report,
    serve.serve,
    flow_filter.flow_filter,
    reproduce.reproduce,
    watch.watch,
):
    app.command()(command)
app.add_typer(scan.app, name="scan")
# Exit statuses. No failure takes 1, which a release gate reads as a finding about the detector.
_BAD_INPUT, _INTERNAL_ERROR = 2, 70
# These never train with XGBoost or LightGBM.
_SCORING = {"predict", "audit", "bitflip", "protect", "serve"}


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"redan {version('redan')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
) -> None:
    pass


def _run() -> None:
    try:
        app(prog_name="redan")
    finally:
        # Left to the interpreter's exit, a failure to write would end in a traceback.
        with suppress(ReaderGone):
            print(end="", flush=True)


def main() -> None:
    """Run a command. Bad input ends it with one message and status 2."""
    guard_standard_streams()
    # Collecting the libraries' objects on the way out would add tenths of a second to every run.
    atexit.register(gc.freeze)
    tune_process(trains=not _SCORING.intersection(sys.argv[1:2]))
    try:
        _run()
    except InputError as error:
        print(f"Error: {escape_controls(error.for_command())}", file=sys.stderr)
        sys.exit(_BAD_INPUT)
    except ProofError as error:
        print(f"Internal error: {error}", file=sys.stderr)
        sys.exit(_INTERNAL_ERROR)
    except ReaderGone:
        # `head`, perhaps, has had enough. That is no failure.
        sys.exit(0)
    except MemoryError:
        print("Error: out of memory. Give fewer rows, or wide data in a sparse format.", file=sys.stderr)
        sys.exit(_BAD_INPUT)
    except Exception:
        traceback.print_exc()
        print("Internal error: this is a bug in Redan, and no finding about the detector.", file=sys.stderr)
        sys.exit(_INTERNAL_ERROR)
