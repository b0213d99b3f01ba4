"""`why` gives the cause of a failure, from RQ's keys."""

import json

import pytest
from rq.results import Result

from support import failing_jobs, jobs
from support.pool import LivePool, wait_for


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("failures")) as live:
        live.start(n1="cpu=2")
        yield live


def why(pool, job_id):
    wait_for(lambda: "job_released" in pool.story(job_id))
    found = pool.client.why(job_id)
    assert (found.state, found.reason) == ("failed", "failed")
    assert found.message.isprintable() and len(found.message) < 1000
    return found.message


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((jobs.fail, "bad shape"), "Cause: ValueError: bad shape"),
        ((jobs.fail, "one\n  two\nKeyError: no"), "Cause: ValueError: one two KeyError: no"),
        ((jobs.fail, "\x1b[2J\0\ud800"), r"Cause: ValueError: \x1b[2J\x00\ud800"),
        ((jobs.fail, "x\nMember 1 failed:\nforged"), "Cause: ValueError: x Member 1 failed: forged"),
        ((failing_jobs.long, 20_000_000), "Cause: ValueError: start xxx"),
        ((failing_jobs.chained,), "Cause: RuntimeError: outer"),
        ((failing_jobs.quoting,), "Cause: OSError: the loader said: Traceback"),
        (
            (failing_jobs.grouped,),
            "Cause: ExceptionGroup: both (2 sub-exceptions); ValueError: one; KeyError",
        ),
        ((jobs.crash,), "killed by signal 9"),
    ],
    ids=["plain", "lines", "controls", "forged", "huge", "chained", "quoting", "group", "crash"],
)
def test_why_gives_a_functions_exception(pool, call, cause):
    job = pool.queue().enqueue(*call, description="a job")

    assert cause in why(pool, job.id)
    *_, end = events = pool.events(job.id)
    short = end.pop("cause")
    assert call[0] is jobs.crash or cause.startswith(f"Cause: {short}: ")  # the type, and none of the text
    assert "Error" not in json.dumps(events)


@pytest.mark.parametrize("rank", [0, 1])
def test_why_names_the_member_that_failed(pool, rank):
    job = pool.queue().options(members=2).enqueue(failing_jobs.in_member, rank)

    assert f"Cause in member {rank}: ValueError: bad shard {rank}" in why(pool, job.id)


@pytest.mark.parametrize(
    ("script", "cause"), [("exit 3", "sh exited with code 3"), ("kill -SEGV $$", "139 stands for SIGSEGV")]
)
def test_why_and_the_last_line_of_a_wait_give_a_programs_exit_code(pool, script, cause):
    done = pool.cli("submit", "--wait", "--", "sh", "-c", script, check=False)

    assert cause in done.stderr.splitlines()[-1]
    assert cause in why(pool, done.stdout.strip())


def test_why_still_answers_once_the_error_is_damaged_or_gone(pool):
    job = pool.queue().enqueue(jobs.fail)
    assert "boom" in why(pool, job.id)

    pool.redis.xadd(Result.get_key(job.id), {"type": Result.Type.FAILED.value, "exc_string": "junk"})
    assert "RQ has no error for it" in why(pool, job.id)
    pool.redis.delete(job.key, Result.get_key(job.id))
    assert "Cause: ValueError. RQ has no error for it" in why(pool, job.id)
