"""The list of commands, and the one place where an error becomes a line on stderr."""

import io
import sys
from importlib.metadata import version as installed_version
from typing import Annotated, NoReturn

import typer
from redis.exceptions import RedisError

from admitq.cli import audit, change, find, observe, operate, serve, submit, tasks
from admitq.cli.demo import demo
from admitq.cli.flags import refuse_stray_url
from admitq.cli.importing import import_
from admitq.cli.output import note
from admitq.cli.run import run
from admitq.cli.simulate import SimulateCommand, simulate
from admitq.cli.up import up
from admitq.events.errors import AdmitqError

_COMMANDS = {
    "Run a pool": [demo, up, serve.scheduler, serve.worker, serve.web],
    "Run programs": [run, submit.submit, submit.output],
    "Run tasks": [tasks.tasks, tasks.trigger],
    "Look at the pool": [observe.status, observe.nodes, observe.limits, observe.demand],
    "Find jobs": [find.jobs, find.failures, observe.why, find.wait],
    "Change jobs": [change.cancel, change.evict, change.retry, change.update],
    "Operate the pool": [operate.apply, operate.pause, operate.resume, operate.drain],
    "Audit and plan": [audit.log, audit.replay, audit.verify, audit.usage, simulate, import_],
}

app = typer.Typer(
    help="Quotas, preemption, gangs and an audit log for Python worker pools, on Redis.",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:  # type: ignore[attr-defined]
        # As with srun, all after the program's name is the program's, so `--` may be left out.
        _settings = {"allow_interspersed_args": _command is not run}
        app.command(
            _command.__name__.rstrip("_"),
            cls=SimulateCommand if _command is simulate else None,
            rich_help_panel=_panel,
            context_settings=_settings,
        )(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"admitq {installed_version('admitq')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _fail(message: object, code: int = 1) -> NoReturn:
    note(" ".join(str(message).split()))
    sys.exit(code)


def main() -> None:
    if sys.argv[1:2] not in (["submit"], ["run"]):  # a program's own arguments may hold one
        refuse_stray_url(sys.argv[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="admitq", standalone_mode=False))
    except AdmitqError as error:
        _fail(error)
    except RedisError as error:
        _fail(f"Redis failed: {error}")
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        _fail(f"{error.format_message()} See `{context.command_path if context else 'admitq'} --help`.", 2)
