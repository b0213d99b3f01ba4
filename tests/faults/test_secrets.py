"""Passwords stay out of all that admitq says, and names cannot drive a terminal."""

import json
import sys
import traceback

import pytest
import typer

import admitq
from admitq.cli import app as cli
from admitq.events.store.connection import connect
from admitq.local.server import LocalRedis
from support import jobs
from support.pool import result_of, wait_for

SECRET = "Zebra"
COMMANDS = typer.main.get_command(cli.build_app()).commands
WITH_A_URL = [name for name, command in COMMANDS.items() if any(p.name == "url" for p in command.params)]
SERVE_WITHOUT_REDIS = {"up", "web"}
MALFORMED = [
    "Zebra",
    "http://:Zebra@127.0.0.1:1",
    "redis:/:Zebra@127.0.0.1:1",
    "redis://:Zebra",
    "redis://:Zebra@127.0.0.1:port",
    "redis://:Zebra@127.0.0.1:1/zero",
    "redis://:Zebra@[::1",
    "redis://:Zebra@a..b:1",
    "redis://Zebra:1/2@127.0.0.1:1",
    "redis://Zebra:1#2@127.0.0.1:1",
    "redis://Zebra:1?2@127.0.0.1:1",
    "redis://127.0.0.1:1?pasword=Zebra",
    "redis://127.0.0.1:1?socket_timeout=Zebra",
    "rediss://127.0.0.1:1?ssl_cert_reqs=Zebra",
    "unix://:a/Zebra@/r.sock",
    "redis+sentinel://:Zebra@127.0.0.1:1",
    "redis+sentinel://:Zebra@/main",
    "redis+sentinel://:Zebra@127.0.0.1:1/main/zero",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with LocalRedis(tmp_path_factory.mktemp("redis")) as running:
        connect(running.url).config_set("requirepass", "another")
        yield running


@pytest.fixture
def run(monkeypatch, capfd):
    """The command line in this process. Returns its exit code, and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["admitq", *arguments])
        monkeypatch.setattr("admitq.cli.serve.set_up_logs", lambda **_: None)
        monkeypatch.setattr("admitq.cli.work.set_up_logs", lambda **_: None)
        monkeypatch.setattr(sys, "path", sys.path.copy())
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code or 0, "".join(capfd.readouterr())

    return run


@pytest.mark.parametrize("url", MALFORMED)
def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(admitq.InputError, match="URL is not valid") as refusal:
        connect(url)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))
    assert refusal.value.__context__ is None


@pytest.mark.parametrize("name", sorted(set(WITH_A_URL) - SERVE_WITHOUT_REDIS))
def test_a_command_that_cannot_get_in_says_so_in_one_line_with_no_password(name, run, server, tmp_path):
    (config := tmp_path / "config.json").write_text('{"pool": {}}')
    required = [str(config) if name == "apply" else "x" for p in COMMANDS[name].params if p.required]
    required += ["x"] * (name in ("cancel", "evict", "retry", "wait")) + ["x", "--pause"] * (name == "update")
    address = f"127.0.0.1:{server.port}"
    for url, cause in {
        f"redis://:{SECRET}@{address}": "refused the user or password",
        f"unix://:{SECRET}@{tmp_path}/absent": "cannot reach",
        f"redis+sentinel://:{SECRET}@{address}/main?sentinel_password={SECRET}": "cannot find",
        f"redis://:{SECRET}@{address}/zero": "not valid",
    }.items():
        code, said = run(name, "--url", url, *required)
        assert (code, said.count("\n"), cause in said, SECRET in said) == (1, 1, True, False), said


@pytest.mark.parametrize("name", sorted(set(WITH_A_URL) - {"submit"}))
def test_a_url_in_the_wrong_place_is_not_repeated(name, run, server):
    code, said = run(name, "--url", server.url, f"redis://:{SECRET}@127.0.0.1:{server.port}")
    assert (code, said) == (2, "admitq: a Redis URL goes after --url, or in ADMITQ_URL\n")


def test_no_repr_holds_the_password(server):
    address = f"127.0.0.1:{server.port}"
    for url in (f"redis://:{SECRET}@{address}", f"redis+sentinel://:{SECRET}@{address}/main"):
        redis = connect(url)
        shown = [admitq.Client(url), admitq.AsyncClient(url), admitq.Queue(connection=redis), redis]
        assert SECRET not in repr([(thing, vars(thing)) for thing in shown])


def test_control_characters_never_reach_a_terminal_raw(pool, run):
    nasty = "a\x1b[2J\x07\x9b2J\x7f\rb"
    pool.scheduler(wait=False)
    worker = pool.worker("n1", "cpu=1", "--verbose")
    result_of(pool.queue().enqueue(jobs.fail, nasty, description=nasty))
    result_of(rejected := pool.queue(nasty).enqueue(jobs.pid))
    pool.redis.sadd("rq:workers", f"rq:worker:{nasty}")
    pool.redis.hset(f"rq:worker:{nasty}", "queues", "default")
    waiting = {"job": "waits", "queue": "default", "options": {"members": 9}}
    join = {"node": "n2", "agent": nasty, "address": nasty, "spec": {"resources": {"cpu": 1}}}
    for command in (
        {"type": "enqueue", **waiting},
        {"type": "join", **join},
        {"type": "evict", "job": nasty},
    ):
        pool.redis.xadd(
            "admitq:inbox", {"command": json.dumps({"id": command["type"], "actor": nasty, **command})}
        )
    wait_for(lambda: "n2" in pool.client.nodes())

    said = [pool.log_of(process) for process in pool.processes]
    for arguments in ("status", "jobs", "nodes", "log", "usage", "replay", f"why {rejected.id}", "why waits"):
        for flags in ((), ("--json",)):
            code, text = run(*arguments.split(), "--url", pool.url, *flags)
            assert code == 0, text
            said.append(text)
    said += [run(command, nasty, "--url", pool.url)[1] for command in ("why", "cancel", "pause", "apply")]
    assert "\\x1b[2J" in pool.log_of(worker)
    assert [text for text in said if set(text) & set("\x1b\x07\x9b\x7f\r")] == []
