"""Changes to jobs: to one, to the ticked ones, or to all that match the request's address."""

from itertools import islice

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response

from admitq.client import actions, bulk
from admitq.client.selection import find_jobs
from admitq.client.selector import Selector
from admitq.events import limits
from admitq.events.errors import InputError, RejectedError
from admitq.events.names import check_name
from admitq.events.store import lease
from admitq.events.store.link import Link
from admitq.events.units import parse_integer
from admitq.web import query
from admitq.web.replies import address, counted, notice, page, stored
from admitq.web.search import Search, showing

DONE = {
    "cancel": "Cancelled {}.",
    "evict": "Asked {} to stop and go back to waiting.",
    "retry": "Enqueued {} again.",
    "update": "Updated {}.",
}
FORM_BYTES = 256 * 1024  # for thousands of ticks
_PLAIN = {"cancel": actions.CANCEL, "evict": actions.EVICT, "retry": actions.RETRY}
_SHOWN_REFUSALS = 3


def _update(form: QueryParams) -> actions.Action:
    priority, to_queue, time_limit = (
        form.get(name, "").strip() or None for name in ("priority", "to_queue", "time_limit")
    )
    return actions.update(
        priority=None
        if priority is None
        else parse_integer(priority, "priority", -limits.PRIORITY, limits.PRIORITY),
        to_queue=to_queue,
        pause=bool(form.get("pause")),
        resume=bool(form.get("resume")),
        time_limit=time_limit,
    )


def _matching(link: Link, action: actions.Action, search: Search, asked_at: int | None) -> list[str]:
    """A job that came to match after the question was not in its count, so it is left alone."""
    selector = search.selector or Selector(queue="*" if search.text else None)
    ids, found = bulk.targets(link, action.verb, selector, action.usual), []
    for start in range(0, len(ids), bulk.BATCH):
        known = find_jobs(link, some := ids[start : start + bulk.BATCH])
        jobs = [known[job] for job in some if job in known]
        earlier = [job for job in jobs if asked_at is None or (job.ended_at or job.submitted_at) <= asked_at]
        found += [job.id for job in showing(link, search.text, earlier)]
    return found


def _question(request: Request, verb: str, form: QueryParams, count: int) -> Response:
    filters, which = query.job_filters(request), f"{form['scope']} job"
    return page(
        "question",
        message=f"{verb.capitalize()} {counted(count, which)}?",
        fields=[*form.multi_items(), ("asked_at", request.app.state.link.now_ms())],
        to=address(f"/actions/{verb}", **filters),
        back=address("/jobs", **filters),
    )


def _outcome(verb: str, ids: list[str], report: bulk.Report) -> str:
    done = DONE[verb].format(f"job {ids[0]}" if len(ids) == 1 else counted(report.changed, "job"))
    if not report.refused:
        return done
    reasons = (why if job in why else f"job {job}: {why}" for job, why in report.refused.items())
    some = "; ".join(islice(reasons, _SHOWN_REFUSALS))
    if len(ids) == 1:
        raise RejectedError(some)
    raise RejectedError(f"{done} {len(report.refused):,} could not be changed, such as: {some}")


def change(request: Request, verb: str, form: QueryParams) -> Response:
    """A form with a `scope` is a selection, which gets a question with its count first."""
    link, scope = request.app.state.link, form.get("scope")
    action = _update(form) if verb == "update" else _PLAIN[verb]
    asked_at = parse_integer(form["asked_at"], "`asked_at`", 0, 2**53) if "asked_at" in form else None
    if scope == "matching":
        if not (ids := _matching(link, action, query.job_search(request), asked_at)):
            return notice("Nothing to do", f"There is no matching job to {verb}.", 200)
    elif not (ids := [check_name(job, "the job id") for job in dict.fromkeys(form.getlist("target"))]):
        raise InputError("no job is ticked")
    given, ids = ids, actions.chosen(link, action, ids, Selector(), dry_run=False)
    if not ids:
        return notice("Nothing to do", f"The array has no job to {verb}.", 200)
    if scope and asked_at is None:
        return _question(request, verb, form, len(ids))
    report = bulk.change_all(ids, action.by(link, request.app.state.access.actor(request)))
    actions.excuse_ended(link, action, given, report)
    message = _outcome(verb, ids, report)
    return notice("Done", message, 200) if lease.leader(link) else stored()
