"""The work of `admitq simulate`: read a workload, run it under each config, and show the outcome."""

import gc
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from admitq.cli.history import reading
from admitq.cli.output import console, note, print_json, say, table
from admitq.client.moments import When, last_within, parse_moment
from admitq.client.usage import start_of
from admitq.events.codec import decode_event
from admitq.events.documents import read_config_document
from admitq.events.errors import InputError
from admitq.events.names import printable
from admitq.events.store.history import History
from admitq.scheduler.simulator.readers.log import scenario_from_log
from admitq.scheduler.simulator.report import wording
from admitq.scheduler.simulator.report.comparison import Comparison, compare, tables
from admitq.scheduler.simulator.report.page import render_report
from admitq.scheduler.simulator.report.summary import Summary, summarise
from admitq.scheduler.simulator.result import Result, run
from admitq.scheduler.simulator.scenario import NEVER_STARTED, Scenario, parse_node_groups, with_config
from admitq.scheduler.simulator.sizing import nodes_for_peak
from admitq.scheduler.simulator.workload import OTHER_THAN_LOGS, kind_of, read_workload

_MOST_REASONS = 10
_MOST_GROUPS = 10
_LINE_EVERY_S = 10
_ONE_TABLE_WIDTH = 130


def read(
    workload: Path | None,
    columns: list[str],
    since: str | None,
    until: str | None,
    url: str | None,
    archive: Path | None,
) -> Scenario:
    if workload and not workload.is_dir() and not (since or until):
        with console(stderr=True).status("Reading the workload") if sys.stderr.isatty() else nullcontext():
            return read_workload(workload, columns)
    if workload and not workload.is_dir() and kind_of(workload) in OTHER_THAN_LOGS:
        raise InputError(
            f"--since and --until are for a pool's log, and {workload} is not one; "
            "a scenario ends at its own `until`"
        )
    if columns:
        raise InputError("--column is for CSV files, and --since and --until are for logs")
    with reading(url, archive, workload) as history:
        return _past_workload(history, since, until)


def _past_workload(history: History, since: When | None, until: When | None) -> Scenario:
    last = last_within(history, None if until is None else parse_moment(until, "until"))
    state, _, notes = start_of(history, since)
    events = (decode_event(data) for page in history.pages(state.seq, last) for data in page)
    scenario = scenario_from_log(events, state)
    if last < state.seq or not scenario.jobs:
        raise InputError("the log has no jobs in that period; widen --since and --until, or name a workload")
    return replace(scenario, notes=[*scenario.notes, *notes])


def show(
    scenario: Scenario,
    title: str,
    configs: list[Path],
    nodes: list[str],
    report: Path | None,
    as_json: bool,
    comparing: bool = False,
) -> None:
    """Run a workload from any source under each config, and print or draw the outcome."""
    names = [str(path) for path in configs] or [title]
    scenarios = [_prepare(scenario, path, nodes) for path in configs] or [_prepare(scenario, None, nodes)]
    if left_out := scenario.skipped.get(NEVER_STARTED):
        note(f"rows left out, as their jobs never started: {left_out}")
    for warning in scenario.warnings:
        note(warning)
    gc.set_threshold(
        20_000, 20, 100
    )  # a run makes few cycles, and each full search goes through all its jobs
    results = [_run(one, name) for one, name in zip(scenarios, names, strict=True)]
    summaries = [summarise(result, compared=comparing) for result in results]
    compared = compare(names, results, summaries) if comparing else None
    if as_json:
        runs = [
            {"jobs": result.history.jobs, "reservations": result.history.reservations, "summary": summary}
            for result, summary in zip(results, summaries, strict=True)
        ]
        named = [{"config": name, **one} for name, one in zip(names, runs, strict=True)]
        if compared:
            print_json(_with_users(named, compared))
        else:
            print_json(runs[0] if len(runs) == 1 else {"comparison": named})
    elif compared:
        _print_comparison(compared)
        _print_outcomes(names, summaries, compared.notes)
    else:
        _print_summaries(names, summaries)
        _print_outcomes(names, summaries, [])
    if report is not None:
        try:
            report.write_text(render_report(title, names, results, summaries, compared), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {report}: {error.strerror}") from None
        if not as_json:
            say(f"The report is in {report}.")


def _prepare(scenario: Scenario, config: Path | None, nodes: list[str]) -> Scenario:
    if config is not None:
        document = read_config_document(config)
        try:
            scenario = with_config(scenario, document)
        except InputError as error:
            raise InputError(f"{config}: {error}") from None
    if nodes:
        scenario = replace(scenario, nodes=parse_node_groups(nodes))
    if not scenario.nodes and scenario.needs_nodes:
        if guess := " ".join(f"--nodes {group}" for group in nodes_for_peak(scenario.jobs)):
            raise InputError(
                "the history names no nodes; give yours with --nodes or in a config's [nodes], "
                f"or start from these, which add up to its busiest moment: {guess}"
            )
        raise InputError(
            "there are no nodes; give some, as in --nodes 4:cpu=8,gpu=2, or in a config's [nodes]"
        )
    return scenario


def _progress_lines(name: str, total: int) -> Callable[[int], None]:
    """For a log file. A short run writes none."""
    told_at = time.monotonic()

    def tell(settled: int) -> None:
        nonlocal told_at
        if time.monotonic() - told_at >= _LINE_EVERY_S:
            told_at = time.monotonic()
            note(f"{name}: {settled:,} of {total:,} jobs started")

    return tell


def _run(scenario: Scenario, name: str) -> Result:
    if not sys.stderr.isatty():
        return run(scenario, _progress_lines(name, len(scenario.jobs)))
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(
        *columns, "jobs started", TimeElapsedColumn(), console=console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(printable(name), total=len(scenario.jobs))
        return run(scenario, lambda settled: bar.update(task, completed=settled))


def _print_summaries(names: list[str], summaries: list[Summary]) -> None:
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


def _with_users(runs: list[dict[str, Any]], compared: Comparison) -> dict[str, object]:
    for one, column in zip(runs, compared.columns[-len(runs) :], strict=True):
        one["summary"] = {**asdict(one["summary"]), "users": column.users}
    first = compared.columns[0]
    real = {"pool": first.pool, "queues": first.queues, "users": first.users, "notes": compared.notes}
    return {"real": real if compared.real else None, "comparison": runs}


def _print_comparison(compared: Comparison) -> None:
    """The pool comes last, where it stays on the screen."""
    names = [column.name for column in compared.columns]
    pool, *parts = tables(compared.columns, _MOST_GROUPS)
    for part in (*parts, pool):
        lines = (
            ["" if index else group, *row] for group, rows in part.groups for index, row in enumerate(rows)
        )
        console().print(table([part.by, "measure", *names], lines, numeric=names))
        if part.left_out:
            say(f"{part.left_out:,} more with fewer jobs are in --report and --json.")
        say("")


def _print_outcomes(names: list[str], summaries: list[Summary], notes: list[str]) -> None:
    for name, summary in zip(names, summaries, strict=True):
        say((f"{name}: " if len(names) > 1 else "") + wording.headline(summary))
        for line in wording.never_started(summary, _MOST_REASONS):
            say(f"  {line}")
    for line in (*wording.remarks(summaries), *notes):
        say(line)
