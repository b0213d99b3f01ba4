"""examples/django, run as examples/README.md says."""

import shutil
import socket
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import httpx

from support.pool import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/django"


def test_the_shop_keeps_to_its_cap_and_its_rate_and_tallies(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "site", ignore=shutil.ignore_patterns("*.db")))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    assert pool.spawn([sys.executable, "manage.py", "migrate"]).wait(60) == 0
    pool.scheduler(None, "--config", "pool.toml", wait=False)
    pool.spawn([sys.executable, "manage.py", "runserver", "--noreload", address])
    pool.worker("n1", "cpu=8", "--django", env={"DJANGO_SETTINGS_MODULE": "shop.settings"})

    with httpx.Client(base_url=f"http://{address}", trust_env=False) as web:

        def answers():
            with suppress(httpx.TransportError):
                return web.get("/receipts/unknown").status_code == 404

        wait_for(answers)
        tenants = ["acme"] * 4 + ["b", "c", "d", "e"]
        ids = [
            web.post(f"/tenants/{it}/receipts", data={"to": "a@example.com"}).json()["id"] for it in tenants
        ]
        for job in ids:
            wait_for(lambda job=job: web.get(f"/receipts/{job}").json()["receipt"], "a receipt")

    with closing(sqlite3.connect("shop.db")) as database:
        runs = database.execute("SELECT began_at, sent_at FROM shop_receipt WHERE tenant = 'acme'").fetchall()
    assert len(runs) == 4
    assert max(sum(began <= at < sent for began, sent in runs) for at, _ in runs) <= 2
    starts = [it["at"] for it in pool.events() if it["type"] == "job_admitted" and it["job"] in ids]
    assert len(starts) == 8
    assert min(later - earlier for earlier, later in zip(starts, starts[5:], strict=False)) >= 1000

    def tallies():
        done = pool.client.jobs(name="tally", state="finished")
        return [pool.queue().fetch_job(job.id).return_value() for job in done]

    wait_for(lambda: {"acme": 4, "b": 1, "c": 1, "d": 1, "e": 1} in tallies(), "a tally of all")
