"""`admitq up`, and the quickstart that runs on it."""

import re
import signal
import socket
import sys
from urllib.request import urlopen

import pytest
from redis import AuthenticationError, Redis

import admitq
from admitq.local.children import admitq_command
from admitq.local.server import LocalRedis, free_port
from support import jobs
from support.launch import ROOT, only_line
from support.pool import TESTS, wait_for

QUICKSTART = ROOT / "examples" / "quickstart"


def start_up(launcher, url, *flags, cwd=TESTS):
    up = launcher.start(admitq_command("up", "--port", "0", *flags), cwd=cwd, env={"ADMITQ_URL": url})
    wait_for(
        lambda: up.poll() is not None or all(w in up.printed() for w in ("leading", "serves", "http://"))
    )
    assert up.poll() is None
    return up


def test_the_quickstart_runs_on_a_redis_that_up_starts_and_that_keeps_its_data(launcher):
    port = free_port()
    url = f"redis://:a%22b%20c@localhost:{port}/0"
    up = start_up(launcher, url, "--config", "pool.toml", "--resources", "cpu=4", cwd=QUICKSTART)

    done = launcher.run([sys.executable, "run.py"], cwd=QUICKSTART, env={"ADMITQ_URL": url})

    assert [line.partition(",")[0] for line in done.stdout.splitlines()] == [
        "backfill: 168 primes below 1000",
        "backfill: 1229 primes below 10000",
        "backfill: 2262 primes below 20000",
        "reports: 25 primes below 100",
    ]
    with urlopen(re.search(r"http://\S+", up.printed())[0] + "/healthz") as reply:
        assert reply.status == 200
    with pytest.raises(AuthenticationError):
        Redis.from_url(f"redis://127.0.0.1:{port}").ping()
    up.terminate()
    assert up.wait() == 0
    assert launcher.survivors() == []

    (folder,) = launcher.folder.rglob(f"redis-{port}")
    assert str(folder) in up.printed()
    with LocalRedis(folder) as server, admitq.Client(server.url) as client:
        assert client.status().queues["backfill"].max == {"cpu": 3}
        assert client.nodes() == {}


def test_on_a_running_redis_it_drains_at_ctrl_c_evicts_at_the_second_and_leaves_redis_alone(
    launcher, tmp_path_factory
):
    with LocalRedis(tmp_path_factory.mktemp("redis")) as server:
        up = start_up(launcher, server.url, "--resources", "cpu=2")
        queue = admitq.Queue(connection=Redis.from_url(server.url))
        gates = [launcher.folder / name for name in ("short", "long")]
        short, long = (queue.enqueue(jobs.hold, str(gate)) for gate in gates)
        wait_for(lambda: all(map(jobs.starts_of, gates)))

        up.send_signal(signal.SIGINT)
        wait_for(lambda: "draining" in up.printed())
        gates[0].touch()
        wait_for(lambda: short.get_status() == "finished")
        # The worker takes signals within a second of each other as one keypress.
        wait_for(lambda: "stopping the running jobs" in up.printed() or up.send_signal(signal.SIGINT))

        assert up.wait() == 0
        assert long.get_status() == "queued"
        assert "Started Redis" not in up.printed()
        assert launcher.survivors() == []


def test_the_worker_gets_the_flags_that_an_application_needs(launcher):
    flags = ["--port=0", f"--url=redis://127.0.0.1:{free_port()}", "--coroutines=7", "--processes=2"]
    flags += ["--resources=cpu=1", "--django", "--preload=json", "--preload=absent"]
    env = {"DJANGO_SETTINGS_MODULE": "shop.settings"}

    done = launcher.run(admitq_command("up", *flags), cwd=ROOT / "examples/django", env=env, check=False)

    assert done.returncode == 1
    assert "--resources cpu=14" in done.stderr and "No module named 'absent'" in done.stderr
    assert launcher.survivors() == []


def test_a_taken_dashboard_port_stops_it_all_and_says_why(launcher):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--port", str(taken.getsockname()[1]), "--url", f"redis://127.0.0.1:{free_port()}"]
        done = launcher.run(admitq_command("up", *flags), check=False)

    assert done.returncode == 1
    assert "pick another --port" in done.stderr
    assert "Traceback" not in done.stderr
    assert launcher.survivors() == []


def test_a_bad_config_is_refused_before_anything_starts(launcher):
    (launcher.folder / "pool.toml").write_text("[queues.a]\nqouta = {cpu = 1}")
    flags = ["--config", "pool.toml", "--url", f"redis://127.0.0.1:{free_port()}"]

    assert "the nearest known one is 'quota'" in only_line(
        launcher.run(admitq_command("up", *flags), check=False)
    )
    assert not list(launcher.folder.rglob("redis-*"))


def test_it_starts_no_redis_for_a_url_that_it_could_not_serve(launcher):
    done = launcher.run(admitq_command("up", "--url", f"unix://{launcher.folder}/none"), check=False)

    assert "cannot reach Redis" in only_line(done)
    assert not list(launcher.folder.rglob("redis-*"))
