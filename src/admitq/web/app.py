"""Every route."""

from functools import partial
from pathlib import Path

from redis.exceptions import RedisError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from admitq.client.admission import Admissions
from admitq.client.threads import Threads
from admitq.events.errors import AdmitqError
from admitq.events.store.connection import connect
from admitq.events.store.history import PoolHistory
from admitq.events.store.link import Link
from admitq.web import actions, api, grants, job_pages, openapi, pages, task_page, task_runs
from admitq.web.guard import Access, guarded
from admitq.web.metrics import Metrics
from admitq.web.readings import Readings
from admitq.web.replays import Replays
from admitq.web.replies import fault, problem

_CHANGING_THREADS = 8  # apart from those of the pages, so that slow ones cannot delay a renewal


def create_app(url: str | None, access: Access, archive: Path | None) -> Starlette:
    app = Starlette(
        routes=[
            Route("/", pages.queues),
            Route("/nodes", pages.nodes),
            Route("/jobs", job_pages.jobs),
            Route("/jobs/{job:path}", job_pages.job),
            Route("/tasks", task_page.tasks),
            Route("/log", pages.log),
            Route("/actions/trigger", task_page.run_now, methods=["POST"]),
            Route("/actions/{action}", actions.act, methods=["POST"]),
            Route("/sign-in", actions.sign_in, methods=["GET", "POST"]),
            Route("/api/status", api.status),
            Route("/api/demand", api.demand),
            Route("/api/jobs", api.jobs),
            Route("/api/jobs/{job:path}", api.job),
            Route("/api/failures", api.failures),
            Route("/api/log", api.log),
            Route("/api/tasks/{name}", task_runs.run, methods=["POST"]),
            Route("/api/grants", grants.ask, methods=["POST"]),
            Route("/api/grants/{token}", grants.keep, methods=["PUT", "DELETE"]),
            Route("/api/openapi.json", openapi.described),
            Route("/metrics", api.metrics),
            Route("/healthz", api.health),
            Mount("/static", StaticFiles(packages=[("admitq.web", "static")])),
        ],
        middleware=[Middleware(guarded, access), Middleware(GZipMiddleware, compresslevel=3)],
        exception_handlers=dict.fromkeys((AdmitqError, RedisError, HTTPException), problem)
        | {Exception: fault},
    )
    link = Link(connect(url))
    app.state.url, app.state.link, app.state.access, app.state.metrics = url, link, access, Metrics(link)
    app.state.readings, app.state.replays = Readings(link), Replays()
    app.state.history = partial(PoolHistory, link, archive)  # each call sees the log as it is then
    app.state.admissions = Admissions(link, "web")
    app.state.threads = Threads(_CHANGING_THREADS)
    return app
