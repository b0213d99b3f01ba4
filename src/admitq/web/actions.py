"""What the buttons do."""

import re
from collections.abc import Callable

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from admitq.client import Client
from admitq.web import job_actions, query
from admitq.web.guard import Access
from admitq.web.replies import notice, page, stored

_ACTIONS: dict[str, tuple[Callable[[Client, str], bool], str]] = {
    "pause": (Client.pause, "Paused {}. Its running jobs go on."),
    "resume": (Client.resume, "Resumed {}."),
    "drain": (Client.drain, "Node {} takes no more jobs."),
    "undrain": (lambda client, node: client.drain(node, undo=True), "Node {} takes jobs again."),
}
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")


async def act(request: Request) -> Response:
    if (name := request.path_params["action"]) in job_actions.DONE:
        form = await query.form(request, job_actions.FORM_BYTES)
        return await run_in_threadpool(job_actions.change, request, name, form)
    if (found := _ACTIONS.get(name)) is None:
        raise HTTPException(404, "there is no such action")
    action, done = found
    target = (await query.form(request)).get("target", "")

    def carry_out() -> bool:
        with Client(request.app.state.url, actor=request.app.state.access.actor(request)) as client:
            return action(client, target)

    if await run_in_threadpool(carry_out):
        return notice("Done", done.format(target), 200)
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
