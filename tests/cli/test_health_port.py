"""`--health-port`."""

import os
import signal
import socket
import urllib.error
import urllib.request
from contextlib import ExitStack

import psutil
import pytest

from admitq.local.server import free_port
from admitq.service import health
from support import jobs
from support.pool import wait_for


def probe(port, path="/healthz"):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=3) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return None, ""


def listening(process):
    return [it.laddr for it in process.net_connections() if it.status == psutil.CONN_LISTEN]


def test_a_leader_a_standby_and_a_worker_are_healthy_while_they_reach_redis(pool, tmp_path):
    ports = [free_port() for _ in range(3)]
    for port in ports[:2]:
        pool.scheduler(None, f"--health-port={port}", wait=False)
    worker = pool.worker("n1", "cpu=1", f"--health-port={ports[2]}")
    wait_for(lambda: [probe(port) for port in ports] == [(200, "ok\n")] * 3, "all to be healthy")
    assert probe(ports[2], "/other")[0] == 404

    with ExitStack() as rude:
        for index in range(200):
            caller = rude.enter_context(socket.create_connection(("127.0.0.1", ports[2])))
            caller.sendall([b"", b"GET /hea", b"\xff\r\n\r\n", b"x" * 10_000][index % 4])
        assert probe(ports[2])[0] == 200
        pool.queue().enqueue(jobs.hold, str(gate := tmp_path / "gate"))
        wait_for(lambda: jobs.starts_of(gate), "a job")
    family = [agent := psutil.Process(worker.pid), *agent.children(recursive=True)]
    assert [address for process in family for address in listening(process)] == [("127.0.0.1", ports[2])]
    assert agent.num_threads() == 1

    taken = pool.cli("worker", f"--health-port={ports[2]}", check=False)
    assert (taken.returncode, taken.stderr.count("\n")) == (1, 1)
    assert "pick another --health-port" in taken.stderr

    pool.server.stop()
    lost = (503, "it is not connected to its pool in Redis\n")
    wait_for(lambda: [probe(port) for port in ports] == [lost] * 3, "all to miss Redis")
    pool.server.start()
    wait_for(lambda: [probe(port)[0] for port in ports] == [200] * 3, "all to recover")
    os.kill(worker.pid, signal.SIGKILL)
    wait_for(lambda: probe(ports[2])[0] is None, "the port to close")


def test_a_loop_that_has_not_begun_or_has_stopped_turning_is_trouble(monkeypatch):
    pulse = health.Pulse()
    assert pulse.trouble() == "it is starting"
    pulse(True)
    assert pulse.trouble() is None
    monkeypatch.setattr(health, "HUNG_S", -1)
    assert "main loop has not turned" in pulse.trouble()


@pytest.mark.parametrize(("host", "port"), [("127.0.0.1", None), ("a" * 99, 1)])
def test_a_bad_address_is_an_error_that_names_the_flag(host, port):
    with pytest.raises(health.InputError, match="--health-port"):
        health.serve_health(host, port)


def test_ports_that_are_picked_before_any_is_used_all_differ():
    assert len({free_port() for _ in range(500)}) == 500
