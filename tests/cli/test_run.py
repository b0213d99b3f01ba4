"""`admitq run`, from a folder and an environment that the workers were not started in."""

import hashlib
import json
import os
import signal
import subprocess
import sys

import msgspec
import pytest
from rq.job import Dependency

from admitq import InputError, RejectedError
from admitq.events.commands import Enqueue
from admitq.events.options import Options
from admitq.local.children import admitq_command
from admitq.workers.output import KEPT_BYTES
from support.pool import result_of, wait_for
from support.scenarios import Desk

CONFIG = {
    "queues": {
        "default": {},
        "people/*": {"defaults": {"resources": {"cpu": 0.5, "gpu": 1, "memory": "1Gi"}}},
    }
}


@pytest.fixture(scope="module")
def pool(module_pool):
    module_pool.scheduler(CONFIG, wait=False)
    own = {"WORKERS_OWN": "kept", "VIRTUAL_ENV": "/the/workers"}
    for node in ("n1", "n2"):
        module_pool.worker(node, "cpu=2,gpu=2,memory=8Gi", wait=False, env=own)
    wait_for(lambda: len(module_pool.client.nodes()) == 2)
    return module_pool


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    return tmp_path.resolve()


def shell(pool, script, **options):
    return pool.client.run(["sh", "-c", script], **options)


def printed(pool, job, code=0):
    assert pool.client.wait(job) == code
    return b"".join(pool.client.output(job)).decode()


def start(pool, script, *flags):
    command = admitq_command("run", *flags, "--", "sh", "-c", script)
    return subprocess.Popen(command, env=pool.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)


def told(process):
    """The next line on stderr, as the job's id and the rest."""
    return process.stderr.readline().decode().strip().split(" ", 3)[2:]


def test_it_runs_here_with_this_path_and_only_the_variables_that_were_named(pool, cli, here, monkeypatch):
    (here / "bin").mkdir()
    (here / "bin/mine").write_text(
        '#!/bin/sh\necho "$(pwd -P)|$PYTHONPATH|$VIRTUAL_ENV|$WORKERS_OWN|$UNNAMED|$NAMED|$GIVEN|$1"\n'
        'echo "$ADMITQ_JOB $ADMITQ_ATTEMPT ${ADMITQ_INDEX-none}" >&2; exit 7'
    )
    (here / "bin/mine").chmod(0o755)
    monkeypatch.setenv("PATH", f"{here}/bin:{os.environ['PATH']}")
    for variable, value in {"PYTHONPATH": "/lib", "UNNAMED": "no", "NAMED": "s3cret"}.items():
        monkeypatch.setenv(variable, value)
    done = cli("run", "--env", "NAMED", "--env", "GIVEN=a=b,c", "mine", "--gpus", check=False)
    job = done.stderr.split()[2]
    assert (done.returncode, done.stdout) == (7, f"{here}|/lib||kept||s3cret|a=b,c|--gpus\n{job} 1 none\n")
    assert "starts on n" in done.stderr and "ended with code 7" in done.stderr
    assert "s3cret" not in json.dumps(pool.events()) + repr(pool.client.find(job)) + done.stderr
    later = [pool.client.submit(["sh", "-c", 'echo "$NAMED$ADMITQ_JOB"']) for _ in range(4)]
    assert {printed(pool, job) for job in later} == {"\n"}


def test_a_job_that_cannot_start_says_why_on_stderr_only(pool, cli, here):
    done = cli("run", "--", "no-such-program", check=False)
    assert (done.returncode, done.stdout) == (127, "")
    assert "cannot run no-such-program" in done.stderr
    (here / "file").touch()
    assert "cannot write the output" in printed(pool, shell(pool, "echo ran", output="file/log"), 1)


def test_a_missing_folder_fails_the_job_and_is_not_made_for_its_output(pool, here, name, monkeypatch):
    (folder := here / "gone").mkdir()
    monkeypatch.chdir(folder)
    pool.client.pause("default")
    job = shell(pool, "echo ran", output="logs/x")
    monkeypatch.chdir(here)
    folder.rmdir()
    pool.client.resume("default")
    assert "--snapshot" in printed(pool, job, 1)
    assert "--snapshot" in pool.client.why(job).message
    assert not folder.exists()


def test_the_foreground_follows_a_wait_an_eviction_and_a_retry(pool, here):
    script = """echo "attempt $ADMITQ_ATTEMPT"
    case $ADMITQ_ATTEMPT in
      1) trap 'echo saved; exit 0' TERM; echo ready; while :; do sleep 0.02; done;;
      2) exit 3;;
    esac"""
    pool.client.pause("default")
    process = start(pool, script, "--retries", "1", "--name", "a/b", "--output", "logs/{name}.{rank}/{job}")
    job, waits = told(process)
    pool.client.resume("default")
    assert "paused" in waits
    assert process.stdout.readline() + process.stdout.readline() == b"attempt 1\nready\n"
    pool.client.evict(job)
    out, err = process.communicate(timeout=45)
    assert (process.returncode, out) == (0, b"saved\nattempt 2\nattempt 3\n")
    news = [" ".join(line.split()[3:5]) for line in err.decode().splitlines() if " waits. " not in line]
    assert news == ["starts on", "is asked", "is evicted", "starts again", "has failed", "starts again"]
    assert (here / "logs/a_b.0" / job).read_bytes() == b"attempt 1\nready\n" + out


def test_the_last_failure_is_the_end_and_gives_the_code(pool):
    job = shell(pool, "echo x; exit $ADMITQ_ATTEMPT", retries=2)
    assert printed(pool, job, 3) == "x\n" * 3
    pool.client.retry(job)
    assert printed(pool, job, 6) == "x\n" * 3


def test_a_slow_reader_gets_every_byte_of_more_than_redis_keeps(pool):
    script = f"import random, sys; sys.stdout.buffer.write(random.Random(1).randbytes({4 * KEPT_BYTES}))"
    job = pool.client.run([sys.executable, "-c", script], followed=True)

    def stored():
        last = pool.redis.xrevrange(f"admitq:output:{job}", count=1)
        return int(last[0][0].split(b"-")[0]) if last else 0

    def is_stuck():
        size = stored()
        return size > KEPT_BYTES and not pool.redis.xread({f"admitq:output:{job}": size}, block=300)

    wait_for(is_stuck)
    assert pool.client.job(job).state == "running" and stored() < 2 * KEPT_BYTES
    got = b"".join(piece for piece in pool.client.follow(job) if isinstance(piece, bytes))
    wanted = subprocess.check_output([sys.executable, "-c", script])
    assert hashlib.sha1(got).digest() == hashlib.sha1(wanted).digest()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGPIPE])
def test_a_signal_or_a_closed_pipe_cancels_the_job(pool, number):
    with start(pool, "trap 'echo bye; exit' TERM; while :; do echo hi; sleep 0.02; done") as process:
        job, _ = told(process)
        process.stdout.readline()
        process.stdout.close() if number == signal.SIGPIPE else process.send_signal(number)
        assert process.wait(45) == 128 + number
        assert number != signal.SIGINT or process.stdout.read().endswith(b"bye\n")
    wait_for(lambda: pool.client.find(job).state == "cancelled")


def test_detach_prints_only_the_id_and_the_defaults_can_be_turned_off(pool, cli):
    usual = cli("run", "--detach", "--", "true").stdout
    plain = json.loads(cli("run", "--json", "--no-resumable", "--no-torchrun", "--", "true").stdout)["job"]
    first, second = (pool.events(job)[0] for job in (usual.removesuffix("\n"), plain))
    assert (first["resumable"], first["torchrun"]) == (True, True)
    assert not {"resumable", "torchrun"} & second.keys()


@pytest.mark.parametrize(
    ("given", "resources"),
    [
        ({"gpus": 2}, {"cpu": 0.5, "gpu": 2, "memory": 2**30}),
        ({"gpus": 0, "memory": "4G"}, {"cpu": 0.5, "memory": 4 * 10**9}),
        ({"cpus": "1/4", "memory": "512m"}, {"cpu": 0.25, "gpu": 1, "memory": 512 * 10**6}),
        ({"gpus": 1, "resources": {"cpu": 2}}, {"cpu": 2, "gpu": 1}),
    ],
)
def test_a_resources_flag_keeps_the_other_defaults_of_a_templates_queue(pool, name, given, resources):
    job = shell(pool, "true", queue=f"people/{name}", **given)
    assert pool.events(job)[0]["resources"] == resources


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"memory": "4096"}, "give it a unit"),
        ({"memory": "4X"}, "unknown unit"),
        ({"gpus": 1.5}, "whole devices"),
        ({"gpus": 1, "resources": {"gpu": 2}}, "both set gpu"),
        ({"cpus": 0}, "no resources"),
        ({"retries": -1}, "retries must be"),
        ({"env": ["NOT_SET_HERE"]}, "not set here"),
        ({"env": ["=x"]}, "NAME=VALUE"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0,1"}}, "the node sets"),
        ({"env": {"X": "\udcff"}}, "not text"),
        *(
            ({"output": path}, "placeholders")
            for path in ("{id}", "{}", "{", "{job.x}", "{job:3d}", "{job!r}")
        ),
        *(({"output": path}, "must name a file") for path in ("", ".", "logs/")),
    ],
)
def test_bad_input_is_refused_at_once(pool, given, cause):
    with pytest.raises((InputError, RejectedError), match=cause):
        shell(pool, "true", **given)


def test_each_member_is_told_what_a_bare_torchrun_reads(pool, here):
    script = "echo $PET_NNODES $PET_NPROC_PER_NODE $PET_NODE_RANK $PET_MASTER_ADDR:$PET_MASTER_PORT"
    printed(pool, shell(pool, script, members=2, gpus=2, output="{rank:02}"))
    first, second = ((here / rank).read_text().split() for rank in ("00", "01"))
    assert (first[:3], second[:3], first[3]) == (["2", "2", "0"], ["2", "2", "1"], second[3])
    assert printed(pool, shell(pool, script)).startswith("1 1 0 127.0.0.1:")


@pytest.mark.parametrize(("failing", "others_code"), [(0, 0), (1, 0), (2, 9)])
def test_a_gang_fails_once_with_the_code_of_the_member_that_failed(pool, here, failing, others_code):
    script = f"""trap 'sleep 0.1; echo stopped; exit {others_code}' TERM; touch ready$RANK
    until [ $RANK = {failing} -a -e ready0 -a -e ready1 -a -e ready2 ]; do sleep 0.02; done; exit 5"""
    job = shell(pool, script, members=3)
    assert (
        b"".join(piece for piece in pool.client.follow(job) if isinstance(piece, bytes)) == b"stopped\n" * 2
    )
    assert pool.client.wait(job) == 5
    assert pool.story(job).count("job_admitted") == 1 and pool.client.find(job).state == "failed"


def test_a_failure_with_a_retry_left_does_not_release_those_that_allow_a_failure(pool, here, gate):
    job = shell(
        pool, f"until [ -e {gate} ]; do sleep 0.02; done; echo $ADMITQ_ATTEMPT > last; false", retries=2
    )
    after = pool.queue().enqueue((here / "last").read_text, depends_on=Dependency([job], allow_failure=True))
    gate.touch()
    assert result_of(after).return_value == "3\n"


def test_ctrl_c_removes_a_waiting_job_and_a_cancel_from_elsewhere_ends_the_foreground(pool):
    with start(pool, "true", "--gpus", "9") as interrupted, start(pool, "true", "--gpus", "9") as other:
        (first, why), (second, _) = told(interrupted), told(other)
        interrupted.send_signal(signal.SIGINT)
        pool.client.cancel(second)
        assert "gpu=9" in why and (interrupted.wait(45), other.wait(45)) == (130, 1)
        assert pool.client.find(first).state == "cancelled" and b"cancelled" in other.stderr.read()


def test_a_node_of_format_1_never_gets_the_job(pool):
    job = shell(pool, "true", resumable=False, torchrun=False)
    options = msgspec.json.decode(pool.redis.hget(f"rq:job:{job}", "admitq_options"), type=Options)
    desk = Desk()
    desk.join("old", cpu=2, format=1)
    desk.request(Enqueue, job=job, queue="default", options=options)
    assert "old is too old for `admitq run`" in desk.why(job).message
