"""The ways of reaching Redis: Sentinel, TLS, ACL users and Unix sockets."""

import re
import subprocess
import tempfile

import pytest
from redis import Redis
from rq import Retry
from rq.command import send_stop_job_command

import admitq
from admitq.events.store.connection import connect
from admitq.local.server import LocalRedis, free_port, server_program
from support import fault_jobs, jobs
from support.faults import PATIENT, assert_sound, events_of, wait_log, wait_started
from support.pool import TESTS, LivePool, result_of, wait_for
from support.proxy import Proxy

PASSWORD = "s3cret/Zebra@#"
ENCODED = "s3cret%2FZebra%40%23"


def documented_rights():
    page = (TESTS.parent / "docs" / "security.md").read_text()
    return re.search(r"ACL SETUSER admitq on >PASSWORD ([^`]*)", page)[1].split()


def point_at(pool, url):
    """From here on the pool's processes and client use this URL."""
    pool.env["ADMITQ_URL"] = url
    pool.client = admitq.Client(url)
    return admitq.Queue(connection=connect(url))


def exercise(pool, queue, gate):
    """Each path that talks to Redis in a way of its own."""
    pool.start(PATIENT | {"nodes": {"llm": {"resources": {"slots": 1}}}}, n1="cpu=2")
    stopped = queue.enqueue(jobs.hold, gate)
    wait_for(lambda: jobs.starts_of(gate))
    send_stop_job_command(queue.connection, stopped.id)
    wait_for(lambda: stopped.get_status() == "stopped")
    big = queue.enqueue(jobs.add, "a" * 100_000, "b")
    child = queue.enqueue(jobs.add, 1, 1, depends_on=big)
    assert (len(result_of(big).return_value), result_of(child).return_value) == (100_001, 2)
    assert "boom" in result_of(queue.enqueue(jobs.fail, retry=Retry(1, interval=1))).exc_string
    assert result_of(queue.options(members=2).enqueue(jobs.add, 2, 2)).return_value == 4
    assert "max_wait" in result_of(queue.options(members=9, max_wait=0.01).enqueue(jobs.pid)).exc_string
    program = pool.client.submit(["echo", "hello"])
    assert (pool.client.wait(program), b"".join(pool.client.output(program))) == (0, b"hello\n")
    with pool.client.admit("chat", resources={"slots": 1}) as grant:
        assert grant.node == "llm"
    assert_sound(pool)
    assert pool.client.status().warnings == []
    assert not any("cannot reach" in pool.log_of(process) for process in pool.processes)


def make_certificate(folder):
    certificate, key = str(folder / "cert.pem"), str(folder / "key.pem")
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    return certificate, key


def test_a_pool_runs_over_tls_as_an_acl_user_with_the_documented_rights(tmp_path):
    (certificate, key), port = make_certificate(tmp_path), free_port()
    files = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate]
    with LivePool(tmp_path, ["--tls-port", str(port), *files]) as pool:
        pool.redis.execute_command("ACL", "SETUSER", "admitq", "on", f">{PASSWORD}", *documented_rights())
        address = f"rediss://admitq:{ENCODED}@127.0.0.1:{port}/0"
        url = f"{address}?ssl_ca_certs={certificate}&ssl_certfile={certificate}&ssl_keyfile={key}"
        exercise(pool, point_at(pool, url), tmp_path / "gate")

        refused = [entry for entry in pool.redis.acl_log() if not entry["object"].startswith("client|")]
        assert refused == []
        said = [*map(pool.log_of, pool.processes), repr(pool.events())]
        assert not any("Zebra" in text for text in said)
        with pytest.raises(admitq.UnavailableError, match="certificate verify failed"):
            admitq.Client(address).status()

        watching = free_port()
        start_sentinel(
            pool, port, "--port", "0", "--tls-port", str(watching), "--tls-replication", "yes", *files
        )
        url = url.replace("rediss", "rediss+sentinel").replace(f":{port}/", f":{watching}/main/")
        assert "n1" in admitq.Client(f"{url}&sentinel_password=watchword").nodes()


def test_a_pool_runs_over_a_unix_socket(tmp_path):
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as short, LivePool(tmp_path, ["--unixsocket", f"{short}/r"]) as pool:
        exercise(pool, point_at(pool, f"unix://{short}/r"), tmp_path / "gate")


def test_a_missing_right_is_named(pool):
    pool.redis.execute_command("ACL", "SETUSER", "narrow", "on", ">pw", "~rq:*", "+@all")
    with pytest.raises(admitq.UnavailableError, match=r"permissions.*security\.md"):
        admitq.Client(pool.url.replace("//", "//narrow:pw@")).status()


def start_sentinel(pool, master_port, *settings):
    config = pool.folder / "sentinel.conf"
    config.write_text(
        f'bind 127.0.0.1\ndir "{pool.folder}"\nrequirepass watchword\n'
        f"sentinel monitor main 127.0.0.1 {master_port} 1\n"
        "sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 3000\n"
    )
    sentinel = pool.spawn([server_program(), str(config), "--sentinel", *settings])
    wait_log(pool, sentinel, "+monitor")
    return sentinel


def test_a_failover_that_loses_the_last_writes_overruns_no_node(tmp_path):
    with (
        LivePool(tmp_path, ["--repl-diskless-sync-delay", "0"]) as pool,
        Proxy(pool.server.port) as between,
        LocalRedis(tmp_path / "replica", settings=["--replicaof", "127.0.0.1", str(between.port)]) as new,
    ):
        replica, master = Redis.from_url(new.url), pool.redis
        wait_for(lambda: replica.info()["master_link_status"] == "up")
        sentinel = start_sentinel(pool, pool.server.port, "--port", str(port := free_port()))
        wait_log(pool, sentinel, "+slave")
        queue = point_at(pool, f"redis+sentinel://127.0.0.1:{port}/main/0?sentinel_password=watchword")
        pool.start(PATIENT, n1="cpu=2")
        kept = queue.enqueue(jobs.hold, tmp_path / "kept", "kept")
        ended = queue.enqueue(jobs.hold, tmp_path / "ended", "ended")
        wait_started(pool, kept, ended)
        granted = queue.enqueue(fault_jobs.hold_alone, tmp_path / "granted")
        wait_for(lambda: pool.story(granted.id) and replica.hexists("admitq:waiting", granted.id))

        # The replica never hears that one job ended, that the next began, or that another was enqueued.
        between.cut()
        (tmp_path / "ended").touch()
        wait_started(pool, granted)
        lost = queue.enqueue(jobs.pid)
        assert replica.xlen("admitq:log") < master.xlen("admitq:log")
        pool.server.process.kill()
        wait_log(pool, sentinel, "+switch-master")
        pool.redis = replica

        wait_log(pool, pool.processes[1], "reloading from the log")
        assert result_of(granted).return_value == []  # its first run was dead before the second began
        assert (result_of(ended).return_value, len(ended.results())) == ("ended", 1)
        (tmp_path / "kept").touch()
        assert result_of(kept).return_value == "kept"
        assert result_of(queue.enqueue(jobs.add, 1, 1)).return_value == 2
        assert_sound(pool)
        assert [len(jobs.starts_of(tmp_path / gate)) for gate in ("kept", "ended")] == [1, 1]
        assert not replica.exists(lost.key) and not events_of(pool, "node_lost")
