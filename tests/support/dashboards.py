"""Dashboards to test, and the work that fills them."""

import re

from starlette.testclient import TestClient

from admitq.events.store.link import Link
from admitq.events.store.records import read_records
from admitq.local.children import admitq_command
from admitq.web.app import create_app
from admitq.web.guard import Access
from support.pool import wait_for

SAME_ORIGIN = {"sec-fetch-site": "same-origin"}


def visitor(url, token=None, base="http://localhost", archive=None, read_token=None):
    """An HTTP client of a dashboard in this process."""
    app = create_app(url, Access(token, read_token), archive)
    return TestClient(app, base_url=base, follow_redirects=False)


def start_dashboard(pool, *flags, env=None):
    """The process, with its `address`."""
    process = pool.spawn(admitq_command("web", "--port", "0", *flags), env)
    process.address = wait_for(lambda: re.search(r"http://[\d.]+:\d+", pool.log_of(process)), "a dashboard")[
        0
    ]
    return process


def wait_state(pool, job, state):
    wait_for(lambda: (found := pool.client.job(job)) and found.state == state, f"job {job} to be {state}")
    return job


def running(pool, queue, script="exec sleep 600", **options):
    return wait_state(pool, pool.client.submit(["sh", "-c", script], queue=queue, **options), "running")


def waiting(pool, queue, **options):
    """A job that no node can take."""
    job = pool.client.submit(["true"], queue=queue, labels={"zone": "nowhere"}, **options)
    return wait_state(pool, job, "waiting")


def ended(pool, job):
    """Its id, once it has a record."""
    wait_for(lambda: read_records(Link(pool.redis), [job]), f"job {job} to end")
    return job


def act(http, action, target=(), params=None, **fields):
    return http.post(
        f"/actions/{action}", params=params, data={"target": target, **fields}, headers=SAME_ORIGIN
    )
