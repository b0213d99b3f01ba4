"""Running a named task over HTTP."""

from functools import partial

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from admitq.events.errors import InputError
from admitq.web import query
from admitq.web.replies import job_address, json
from admitq.workers.tasks import NotForHttpError, UnknownTaskError, enqueue_task


class Enqueued(Struct):
    id: str


async def run(request: Request) -> Response:
    state, fields = request.app.state, await query.fields(request, ("args", "kwargs"))
    if (key := request.headers.get("idempotency-key")) == "":
        raise InputError("Idempotency-Key is empty; give it a value of this request's own, or leave it out")
    name, actor = request.path_params["name"], state.access.actor(request)
    try:
        job = await state.threads.run(
            partial(enqueue_task, state.link, name, **fields, actor=actor, key=key, http=True)
        )
    except UnknownTaskError as error:
        raise HTTPException(404, str(error)) from None
    except NotForHttpError as error:
        raise HTTPException(403, str(error)) from None
    response = json(Enqueued(job), 201)
    response.headers["location"] = f"/api{job_address(job)}"
    return response
