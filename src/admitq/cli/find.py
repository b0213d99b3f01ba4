"""`jobs`, `failures` and `wait`: finding jobs in any state, and seeing how they end."""

from collections import Counter
from typing import Annotated

import typer

from admitq.cli import job_tables
from admitq.cli.flags import Json, Url
from admitq.cli.output import note, print_json, print_json_array, say
from admitq.cli.progress import showing_progress
from admitq.cli.selectors import JobIds, selecting
from admitq.client.arrays import ArrayInfo
from admitq.client.estimates import with_starts
from admitq.client.ids import given_ids
from admitq.client.selection import Selector, failure_groups, select
from admitq.client.stuck import telling_of_obstacles
from admitq.client.waiting import wait_for
from admitq.events import views
from admitq.events.errors import InputError
from admitq.events.store import keys
from admitq.events.store.connection import connect
from admitq.events.store.link import Link

_ROWS = 100
_SHOWN_IDS = 10


@selecting
def jobs(
    selector: Selector,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"By default {_ROWS}, and with --json or --csv all.")
    ] = None,
    json: Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: Url = None,
) -> None:
    """List the running and waiting jobs, or with --state any others."""
    if json and csv:
        raise InputError("give --json or --csv, not both")
    link, most = Link(connect(url)), limit or _ROWS
    now = link.now_ms()  # also so that nothing is printed if Redis is away
    if json:
        print_json_array(with_starts(link, select(link, selector, limit)))
    elif csv:
        job_tables.write_csv(select(link, selector, limit))
    elif found := list(select(link, selector, most + 1, fold=True)):  # one more, to know if there are more
        job_tables.print_jobs(found[:most], now)
        if len(found) > most:
            say(f"These are the first {most:,}; raise --limit for more.")
        if any(isinstance(job, ArrayInfo) for job in found[:most]):
            say("A row with counts is an array; `admitq jobs --array ID` lists its jobs.")
    elif selector.states or selector.cause or selector.array:
        say("No job matches.")
    elif selector:
        say("No such job is in the pool. With --state all, scheduled and ended jobs are listed too.")
    else:
        say("No job is waiting or running.")
    if not (json or csv or selector) and (deferred := link.call("HLEN", keys.view(views.DEFERRED))):
        say(f"{deferred:,} more wait{'s' * (deferred == 1)} for other jobs; add --state deferred to see.")


@selecting
def failures(selector: Selector, ids: JobIds = None, json: Json = False, url: Url = None) -> None:
    """Group the failed jobs by name and cause."""
    link = Link(connect(url))
    groups = failure_groups(link, selector, given_ids(link, ids, selector))
    if json:
        print_json(groups)
    elif not groups:
        say("No failed job matches." if ids or selector else "No job has failed.")
    else:
        job_tables.print_failures(groups[:_ROWS])
        if len(groups) > _ROWS:
            say(f"These are the largest {_ROWS} of {len(groups):,} groups; --json has all.")
        say("Next: `admitq why EXAMPLE` for its error, or `admitq retry --cause CAUSE`.")


@selecting
def wait(selector: Selector, ids: JobIds = None, json: Json = False, url: Url = None) -> None:
    """Wait until jobs have ended for good. Exits with 0 if all finished."""
    link = Link(connect(url))
    with showing_progress("Waiting") as progress:
        ended = wait_for(
            link, given_ids(link, ids, selector), selector, progress, telling_of_obstacles(link, note)
        )
    others = [job for job, ending in ended.items() if ending != "finished"]
    if json:
        print_json(ended)
    else:
        counts = ", ".join(f"{count:,} {ending}" for ending, count in Counter(ended.values()).most_common())
        say(f"{counts}." if ended else "No job matches.")
    if others:
        more = len(others) - _SHOWN_IDS
        note(f"not finished: {', '.join(others[:_SHOWN_IDS])}" + f" and {more:,} more" * (more > 0))
        raise typer.Exit(1)
