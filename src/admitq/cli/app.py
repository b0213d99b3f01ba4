"""The list of commands, and the one place where an error becomes a line on stderr."""

import sys

import typer

from admitq.cli.simulate import simulate
from admitq.events.errors import AdmitqError
from admitq.events.names import printable

app = typer.Typer(
    help="Quotas, preemption, gangs and an audit log for Python worker pools, on Redis.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(simulate)


@app.callback()
def _root() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="admitq")
    except AdmitqError as error:
        print(f"admitq: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
