"""The page of the config's tasks, and its button."""

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from admitq.client.tasks import read_tasks, task_names, trigger
from admitq.web import query
from admitq.web.replies import notice, page

_TASKS = 100


def tasks(request: Request) -> Response:
    link, text, after = request.app.state.link, query.text(request, "q"), query.text(request, "after")
    names = [
        name
        for name in task_names(link)
        if name > (after or "") and (text or "").casefold() in name.casefold()
    ]
    found = read_tasks(link, names[:_TASKS])
    return page(
        "tasks", status=request.app.state.readings.status(), tasks=found, q=text, more=len(names) > _TASKS
    )


async def run_now(request: Request) -> Response:
    state, name = request.app.state, (await query.form(request)).get("target", "")
    job_id = await run_in_threadpool(trigger, state.link, name, state.access.actor(request))
    return notice("Done", f"Task {name} is enqueued as job {job_id}", 200)
