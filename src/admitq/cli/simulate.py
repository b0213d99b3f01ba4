"""`admitq simulate`. The simulator is imported late, so that other commands start fast."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from admitq.cli.flags import ArchiveFolder, Since, Until, Url
from admitq.events.errors import InputError

_CONFIG_ENDINGS = (".toml", ".yaml", ".yml", ".json")


class SimulateCommand(TyperCommand):
    """`--compare` takes all the configs that follow it, which no option of Typer can."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt: list[str] = []
        for arg in args:
            follows = spelt[-2:-1] == ["--compare"] or (spelt and spelt[-1].startswith("--compare="))
            is_config = arg.lower().endswith(_CONFIG_ENDINGS) and not arg.startswith("-")
            spelt += ["--compare", arg] if follows and is_config else [arg]
        return super().parse_args(ctx, spelt)


def simulate(
    workload: Annotated[
        Path | None,
        typer.Argument(
            help="A scenario (.toml, .yaml, .json), a trace (.csv, .swf), the output of sacct, an exported "
            "log (.jsonl) or an archive. By default the pool's own log."
        ),
    ] = None,
    config: Annotated[
        list[Path] | None,
        typer.Option(
            "--config", "-c", metavar="FILE", help="Run under this config. Give it twice to compare two."
        ),
    ] = None,
    compare: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE...",
            help="Run under each of these configs, and set them beside the real waits, by queue and by user.",
        ),
    ] = None,
    nodes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COUNT:RESOURCES", help="Run on these nodes, such as 4:gpu=8,cpu=64. Repeatable."
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=COLUMN",
            help="Read a job field from a CSV column, as in runs_for=duration or memory=mem:Mi. Repeatable.",
        ),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Draw use against quota, and the waits.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every job's runs and the summary.")] = False,
    since: Since = None,
    until: Until = None,
    archive: ArchiveFolder = None,
    url: Url = None,
) -> None:
    """Run a workload, or the pool's own past, through the scheduler on a virtual clock."""
    from admitq.cli import simulation

    if config and compare:
        raise InputError("--compare names its own configs; list them all after it, and drop --config")
    _check_report(report)
    scenario = simulation.read(workload, column or [], since, until, url, archive)
    title = workload.name if workload else "the pool's log"
    simulation.show(scenario, title, compare or config or [], nodes or [], report, as_json, bool(compare))


def _check_report(path: Path | None) -> None:
    """Before the run, which may be long. The ending keeps a slip from overwriting a workload."""
    if path is not None and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report writes a web page, so the name {path} must end in .html")
    if path is not None and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
