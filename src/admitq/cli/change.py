"""`cancel`, `evict`, `retry` and `update`: changing one job, or very many."""

import sys
from typing import Annotated

import typer

from admitq.cli.flags import Json, Url
from admitq.cli.output import note, print_json, say, say_stored
from admitq.cli.progress import showing_progress
from admitq.cli.selectors import JobIds, selecting
from admitq.client import actions, bulk
from admitq.client.ids import given_ids
from admitq.client.selector import Selector
from admitq.events.errors import AdmitqError, InputError, RejectedError
from admitq.events.store import inbox, lease, rows
from admitq.events.store.connection import connect
from admitq.events.store.link import Link

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask. Off a terminal, selectors need it.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count the jobs.")]

_SHOWN_REFUSALS = 10
_WORDS = {  # while it works, and when it is done
    "cancel": ("Cancelling", "Cancelled {}."),
    "evict": ("Evicting", "Asked {} to stop and go back to waiting."),
    "retry": ("Retrying", "Enqueued {} again."),
    "update": ("Updating", "Updated {}."),
}


@selecting
def cancel(
    selector: Selector,
    ids: JobIds = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """Remove waiting jobs, or stop running ones for good."""
    _change(actions.CANCEL, selector, ids, url, yes=yes, dry_run=dry_run, json=json)


@selecting
def evict(
    selector: Selector,
    ids: JobIds = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """Stop running jobs, and put them back in their queues."""
    _change(actions.EVICT, selector, ids, url, yes=yes, dry_run=dry_run, json=json)


@selecting
def retry(
    selector: Selector,
    ids: JobIds = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """Run failed jobs again, or with --state cancelled ones."""
    _change(actions.RETRY, selector, ids, url, yes=yes, dry_run=dry_run, json=json)


@selecting
def update(
    selector: Selector,
    ids: JobIds = None,
    priority: Annotated[int | None, typer.Option(help="Higher goes first.")] = None,
    to_queue: Annotated[str | None, typer.Option(metavar="QUEUE", help="Move them there.")] = None,
    pause: Annotated[bool, typer.Option("--pause", help="Keep them from starting.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Let them start again.")] = False,
    time_limit: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Also of running jobs, counted from their start.")
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    json: Json = False,
    url: Url = None,
) -> None:
    """Change jobs' priority, queue or time limit, or pause them."""
    action = actions.update(
        priority=priority, to_queue=to_queue, pause=pause, resume=resume, time_limit=time_limit
    )
    _change(action, selector, ids, url, yes=yes, dry_run=dry_run, json=json)


def _counted(count: int) -> str:
    return f"{count:,} job{'s' * (count != 1)}"


def _change(
    action: actions.Action,
    selector: Selector,
    given: list[str] | None,
    url: str | None,
    *,
    yes: bool,
    dry_run: bool,
    json: bool,
) -> None:
    link = Link(connect(url))
    named = given_ids(link, given, selector)
    ids = actions.chosen(link, action, named, selector, dry_run=dry_run)
    if dry_run:
        report = bulk.Report(matched=len(ids))
        print_json(report) if json else say(f"Would {action.verb} {_counted(len(ids))}. Nothing has changed.")
        return
    if not given and not yes:
        _confirm(action.verb, len(ids))
    report = _carry_out(link, action, ids)
    actions.excuse_ended(link, action, named or (), report)
    if json:
        print_json(report)
    elif not report.matched:
        say(f"The array has no job to {action.verb}." if named else "No job matches.")
        if named and action is actions.RETRY:
            say(f"`admitq retry --array {named[0]} --state cancelled` runs cancelled ones again.")
    elif report.changed:
        _tell(link, action.verb, ids, report.changed)
    _raise_refusals(report)


def _confirm(verb: str, count: int) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"this would {verb} {_counted(count)}; off a terminal, add --yes to do it")
    if count:
        print(f"{verb.title()} {_counted(count)}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise RejectedError("nothing has changed")


def _carry_out(link: Link, action: actions.Action, ids: list[str]) -> bulk.Report:
    act, reached = action.by(link, inbox.current_actor()), 0
    try:
        with showing_progress(_WORDS[action.verb][0]) as show:

            def progress(done: int, total: int) -> None:
                nonlocal reached
                show(reached := done, total)

            return bulk.change_all(ids, act, progress)
    except (AdmitqError, KeyboardInterrupt):
        if reached:
            note(f"stopped after {reached:,} of {_counted(len(ids))}; run it again for the rest")
        raise


def _tell(link: Link, verb: str, ids: list[str], changed: int) -> None:
    if lease.leader(link) is None:
        say_stored()
    elif len(ids) > 1:
        say(_WORDS[verb][1].format(_counted(changed)))
    elif verb == "evict":
        say(f"Asked job {ids[0]} to stop. It then goes back to its queue.")
    elif verb == "cancel" and (row := rows.read_job(link, ids[0])) and row.run:
        say(f"Asked job {ids[0]} to stop.")
    else:
        say(_WORDS[verb][1].format(f"job {ids[0]}"))


def _raise_refusals(report: bulk.Report) -> None:
    refusals = [why if job in why else f"job {job}: {why}" for job, why in report.refused.items()]
    if report.matched == len(refusals) == 1:
        raise RejectedError(refusals[0])
    for refusal in refusals[:_SHOWN_REFUSALS]:
        note(refusal)
    if refusals:
        more = "; --json lists all" * (len(refusals) > _SHOWN_REFUSALS)
        raise RejectedError(f"{len(refusals):,} of {_counted(report.matched)} could not be changed{more}")
