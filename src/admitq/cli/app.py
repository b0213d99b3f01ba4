"""The list of commands, and the one place where an error becomes a line on stderr."""

import gc
import io
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from admitq.cli.flags import refuse_stray_url
from admitq.cli.output import note
from admitq.events.errors import AdmitqError

# Each is MODULE.FUNCTION, so that a command loads only its own code.
_PANELS = {
    "Run a pool": "demo.demo up.up serve.scheduler work.worker serve.web",
    "Run programs": "run.run submit.submit submit.output",
    "Run tasks": "tasks.tasks tasks.trigger",
    "Look at the pool": "status.status status.nodes observe.limits observe.demand",
    "Find jobs": "find.jobs find.failures observe.why find.wait",
    "Change jobs": "change.cancel change.evict change.retry change.update",
    "Operate the pool": "operate.apply operate.pause operate.resume operate.drain",
    "Audit and plan": "audit.log audit.replay audit.verify audit.usage simulate.simulate importing.import_",
}
_COMMANDS = {
    function.rstrip("_"): (panel, module, function)
    for panel, commands in _PANELS.items()
    for module, function in (command.split(".") for command in commands.split())
}


def build_app(wanted: str = "") -> typer.Typer:
    """With that command alone, or with all if there is none of that name."""
    app = typer.Typer(
        help="Quotas, preemption, gangs and an audit log for Python worker pools, on Redis.",
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        panel, module, function = _COMMANDS[name]
        home = import_module(f"{__package__}.{module}")
        # As with srun, all after the program's name is the program's, so `--` may be left out.
        settings = {"allow_interspersed_args": name != "run"}
        parser = getattr(home, f"{name.title()}Command", None)
        app.command(name, cls=parser, rich_help_panel=panel, context_settings=settings)(
            getattr(home, function)
        )
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"admitq {import_module('importlib.metadata').version('admitq')}")
        raise typer.Exit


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
    arguments = sys.argv[1:] or ["--help"]
    gc.disable()  # imports make no garbage, and looking for it takes a tenth of a short command
    app = build_app(arguments[0])
    gc.freeze()
    gc.enable()
    try:
        sys.exit(app(arguments, prog_name="admitq", standalone_mode=False))
    except AdmitqError as error:
        _fail(error)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        _fail(f"{error.format_message()} See `{context.command_path if context else 'admitq'} --help`.", 2)
    except Exception as error:
        from redis.exceptions import RedisError  # `simulate` and `import` start faster without it

        if not isinstance(error, RedisError):
            raise
        _fail(f"Redis failed: {error}")
