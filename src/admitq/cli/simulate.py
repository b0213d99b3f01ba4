"""`admitq simulate`. The simulator is imported late, so that other commands start fast."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from admitq.cli.flags import Url
from admitq.cli.history import ArchiveFolder, Since, Until, reading
from admitq.cli.output import console, print_json, say, table
from admitq.events.errors import InputError

if TYPE_CHECKING:
    from admitq.scheduler.simulator.report.summary import Summary
    from admitq.scheduler.simulator.result import Result
    from admitq.scheduler.simulator.scenario import Scenario

_MOST_REASONS = 10
_ONE_TABLE_WIDTH = 130


def simulate(
    workload: Annotated[
        Path | None,
        typer.Argument(
            help="A scenario (.toml, .yaml, .json), a trace (.csv, .swf), an exported log (.jsonl) or an "
            "archive. By default the pool's own log."
        ),
    ] = None,
    config: Annotated[
        list[Path] | None,
        typer.Option(
            "--config", "-c", metavar="FILE", help="Run under this config. Give it twice to compare two."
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
    from admitq.scheduler.simulator.workload import OTHER_THAN_LOGS, kind_of, read_workload

    _check_report(report)
    if workload and (since or until) and not workload.is_dir() and kind_of(workload) in OTHER_THAN_LOGS:
        raise InputError(
            f"--since and --until are for a pool's log, and {workload} is not one; "
            "a scenario ends at its own `until`"
        )
    if workload is None or workload.is_dir() or since or until:
        from admitq.client.past_workload import past_workload

        if column:
            raise InputError("--column is for CSV files, and --since and --until are for logs")
        with reading(url, archive, workload) as history:
            scenario = past_workload(history, since, until)
        title = workload.name if workload else "the pool's log"
        show_simulation(scenario, title, config or [], nodes or [], report, as_json)
        return
    with console(stderr=True).status("Reading the workload") if sys.stderr.isatty() else nullcontext():
        scenario = read_workload(workload, column or ())
    show_simulation(scenario, workload.name, config or [], nodes or [], report, as_json)


def show_simulation(
    scenario: Scenario, title: str, configs: list[Path], nodes: list[str], report: Path | None, as_json: bool
) -> None:
    """Run a workload from any source under each config, and print or draw the outcome."""
    from admitq.scheduler.simulator.report.summary import summarise

    names = [str(path) for path in configs] or [title]
    scenarios = [_prepare(scenario, path, nodes) for path in configs] or [_prepare(scenario, None, nodes)]
    results = [_run(one, name) for one, name in zip(scenarios, names, strict=True)]
    summaries = [summarise(result) for result in results]
    if as_json:
        runs = [
            {"jobs": result.history.jobs, "reservations": result.history.reservations, "summary": summary}
            for result, summary in zip(results, summaries, strict=True)
        ]
        named = [{"config": name, **one} for name, one in zip(names, runs, strict=True)]
        print_json(runs[0] if len(runs) == 1 else {"comparison": named})
    else:
        _print_summaries(names, summaries)
    if report is not None:
        from admitq.scheduler.simulator.report.page import render_report

        try:
            report.write_text(render_report(title, names, results, summaries), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {report}: {error.strerror}") from None
        if not as_json:
            say(f"The report is in {report}.")


def _check_report(path: Path | None) -> None:
    """Before the run, which may be long. The ending keeps a slip from overwriting a workload."""
    if path is not None and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report writes a web page, so the name {path} must end in .html")
    if path is not None and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def _prepare(scenario: Scenario, config: Path | None, nodes: list[str]) -> Scenario:
    from msgspec.structs import replace

    from admitq.events.documents import read_config_document
    from admitq.scheduler.simulator.scenario import parse_node_groups, with_config

    if config is not None:
        document = read_config_document(config)
        try:
            scenario = with_config(scenario, document)
        except InputError as error:
            raise InputError(f"{config}: {error}") from None
    if nodes:
        scenario = replace(scenario, nodes=parse_node_groups(nodes))
    if not scenario.nodes and scenario.needs_nodes:
        raise InputError(
            "there are no nodes; give some, as in --nodes 4:cpu=8,gpu=2, or in a config's [nodes]"
        )
    return scenario


def _run(scenario: Scenario, name: str) -> Result:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from admitq.events.names import printable
    from admitq.scheduler.simulator.result import run

    if not sys.stderr.isatty():
        return run(scenario)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(
        *columns, "jobs started", TimeElapsedColumn(), console=console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(printable(name), total=len(scenario.jobs))
        return run(scenario, lambda settled: bar.update(task, completed=settled))


def _print_summaries(names: list[str], summaries: list[Summary]) -> None:
    from admitq.scheduler.simulator.report import wording

    rows, measures = wording.rows(summaries), wording.MEASURES
    if len(summaries) == 1:
        parts = [slice(None)] if console().width >= _ONE_TABLE_WIDTH else [slice(6), slice(6, None)]
        tables = [
            table(
                ["queue", *measures[part]], ([name, *runs[0][part]] for name, runs in rows), numeric=measures
            )
            for part in parts
        ]
    else:
        lines = (
            ["" if index else queue, measure, *(cells[index] for cells in runs)]
            for queue, runs in rows
            for index, measure in enumerate(measures)
        )
        tables = [table(["queue", "measure", *names], lines, numeric=names)]
    for drawn in tables if summaries[0].queues else ():
        console().print(drawn)
        say("")
    for name, summary in zip(names, summaries, strict=True):
        say((f"{name}: " if len(names) > 1 else "") + wording.headline(summary))
        for line in wording.never_started(summary, _MOST_REASONS):
            say(f"  {line}")
    for line in wording.remarks(summaries):
        say(line)
