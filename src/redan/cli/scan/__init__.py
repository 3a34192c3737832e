"""`redan scan`: the commands for port scans."""

import typer

from redan.cli.scan import audit, harden, lab, train

app = typer.Typer(
    help="Train a port-scan detector, attack it and harden it.", no_args_is_help=True, rich_markup_mode=None
)
app.command()(train.train)
app.command()(audit.audit)
app.command()(harden.harden)
app.command()(lab.lab)
