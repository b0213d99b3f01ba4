"""What the buttons do."""

import re
from collections.abc import Callable
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from admitq.client import Client
from admitq.client.draining import describe_node
from admitq.web import job_actions, query
from admitq.web.guard import Access
from admitq.web.replies import notice, page, stored

Action = Callable[[Client, str, QueryParams], str | None]  # says what was done, unless it is only stored


def _switch(action: Callable[[Client, str], bool], done: str) -> Action:
    return lambda client, queue, form: done.format(queue) if action(client, queue) else None


def _drain(client: Client, node: str, form: QueryParams, *, undo: bool = False) -> str | None:
    gpu, at, reason = (form.get(field, "").strip() or None for field in ("gpu", "at", "reason"))
    done = client.drain(
        node, undo=undo, evict="evict" in form, keep="keep" in form, gpu=gpu, at=at, reason=reason
    )
    return describe_node(client.status(), node, undone=undo) if done else None


_ACTIONS: dict[str, Action] = {
    "pause": _switch(Client.pause, "Paused {}. Its running jobs go on."),
    "resume": _switch(Client.resume, "Resumed {}."),
    "drain": _drain,
    "undrain": partial(_drain, undo=True),
}
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")


async def act(request: Request) -> Response:
    if (name := request.path_params["action"]) in job_actions.DONE:
        form = await query.form(request, job_actions.FORM_BYTES)
        return await run_in_threadpool(job_actions.change, request, name, form)
    if (action := _ACTIONS.get(name)) is None:
        raise HTTPException(404, "there is no such action")
    form = await query.form(request)

    def carry_out() -> str | None:
        with Client(request.app.state.url, actor=request.app.state.access.actor(request)) as client:
            return action(client, form.get("target", ""), form)

    if done := await run_in_threadpool(carry_out):
        return notice("Done", done, 200)
    return stored()


async def sign_in(request: Request) -> Response:
    access: Access = request.app.state.access
    if request.method != "POST":
        return RedirectResponse("/", 303) if access.is_open else page("sign_in", back="/", wrong=False)
    fields = await query.form(request)
    back = fields["back"] if _OWN_PAGE.fullmatch(fields.get("back", "")) else "/"
    if not access.is_token(token := fields.get("token", "").strip()):
        return page("sign_in", 403, back=back, wrong=True)
    response = RedirectResponse(back, 303)
    access.sign_in(request, response, token, fields.get("name", ""))
    return response
