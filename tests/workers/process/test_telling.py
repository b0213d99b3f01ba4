"""A run's cause of failure, its progress, its output, and a change of its time limit."""

import asyncio
import os

import pytest
import rq

import admitq
from admitq.client.updates import Change, update_jobs
from admitq.events.errors import InputError
from admitq.events.store.link import Link
from admitq.events.store.progress import read_progress
from support import telling_jobs as jobs
from support.pool import LivePool, result_of, wait_for, wait_status

CONFIG = {"queues": {"default": {"stop_grace": "1s"}, "kept": {"defaults": {"capture_output": True}}}}
ON_RQS_PATH = {"on_success": rq.Callback(jobs.succeeded)}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("telling")) as pool:
        pool.env.pop("PYTHONUNBUFFERED", None)
        pool.node = pool.start(CONFIG, n1="cpu=20")["n1"]
        yield pool


def cause_of(pool, job_id):
    [end] = wait_for(lambda: [event for event in pool.events(job_id) if event["type"] == "job_released"])
    return end["cause"]


def test_a_failure_has_a_cause_that_like_failures_share(pool):
    queue, submit = pool.queue(), pool.client.submit
    wanted = {
        submit(["sh", "-c", "exit 3"]): "exit 3",
        submit(["sh", "-c", "kill -9 $$"]): "signal 9",
        submit(["sleep", "60"], time_limit=1): "time_limit",
        submit(["true"]): None,
    }
    for path in ({}, ON_RQS_PATH):
        for how, cause in {"raise": "ValueError", "exit": "exit 3", "kill": "signal 9"}.items():
            wanted[queue.enqueue(jobs.end, how, **path).id] = cause
        wanted[queue.enqueue(jobs.end, "hang", job_timeout=1, **path).id] = "time_limit"
    wanted[queue.enqueue(jobs.disguise_the_limit, job_timeout=1).id] = "time_limit"
    assert {job_id: cause_of(pool, job_id) for job_id in wanted} == wanted
    assert "secret" not in str(pool.events())


def test_a_gangs_cause_is_that_of_the_member_that_failed_first(pool, tmp_path):
    gang = pool.queue().options(members=2)
    os.mkfifo(tmp_path / "pipe")
    wanted = {
        gang.enqueue(jobs.end_by_rank, "hang", "raise").id: "ValueError",
        gang.enqueue(jobs.end_by_rank, None, "exit").id: "exit 3",
        gang.enqueue(jobs.end_by_rank, "raise", "hang").id: "ValueError",
        gang.enqueue(jobs.follow_a_death, str(tmp_path / "pipe")).id: "signal 9",
        pool.client.submit(["sh", "-c", '[ "$RANK" = 1 ] && exit 7; sleep 60'], members=2): "exit 7",
    }
    assert {job_id: cause_of(pool, job_id) for job_id in wanted} == wanted


@pytest.fixture(scope="module")
def desk(pool):
    """The queue of a node that the config declares."""
    nodes = {"desk": {"resources": {"seat": 2}}}
    pool.cli("apply", pool.config_file(CONFIG | {"nodes": nodes}))
    return {"queue": "default", "resources": {"seat": 1}}


def test_the_cause_of_a_failed_admit_is_its_exceptions_type(pool, desk):
    with pytest.raises(KeyError), pool.client.admit(**desk) as grant:
        raise KeyError("a secret")
    assert cause_of(pool, grant.job) == "KeyError"

    async def fail():
        async with admitq.AsyncClient(pool.url) as client:
            with pytest.raises(OSError):
                async with client.admit(**desk) as grant:
                    raise OSError
            return grant.job

    assert cause_of(pool, asyncio.run(fail())) == "OSError"


def progress_of(pool, *job_ids):
    return read_progress(Link(pool.redis), job_ids)


def test_progress_shows_while_its_run_lasts_and_leaves_nothing_behind(pool, desk, tmp_path):
    gate, queue = tmp_path / "gate", pool.queue()
    plain, evicted = (queue.enqueue(jobs.count, str(gate), total) for total in (None, 200_000))
    gang = queue.options(members=2).enqueue(jobs.count, str(gate), 0.5)
    with pool.client.admit(**desk) as grant:
        grant.progress(1.5, 3)
        wanted = {plain.id: (100_000, None), evicted.id: (100_000, 200_000), gang.id: (100_000, 0.5)}
        wanted[grant.job] = (1.5, 3)
        wait_for(lambda: progress_of(pool, "unknown", *wanted) == wanted)
    pool.client.evict(evicted.id)
    wait_for(lambda: pool.story(evicted.id).count("job_started") == 2)
    assert progress_of(pool, evicted.id, grant.job) == {}
    gate.touch()
    pool.wait_idle()
    wait_for(lambda: not pool.redis.keys("*progress*"), timeout=5)  # long before it would expire
    assert not any("done" in event or "progress" in event["type"] for event in pool.events())


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), 2**61, "3", True, [1]], ids=repr)
def test_progress_that_is_no_count_is_refused(pool, desk, bad):
    with pool.client.admit(**desk) as grant:
        with pytest.raises(InputError, match="done must be a number"):
            grant.progress(bad, 5)
        with pytest.raises(InputError, match="total must be a number"):
            grant.progress(1, bad)


def output_of(pool, job):
    return b"".join(pool.client.output(job.id)).decode()


def chatter_of(word):
    return "".join(f"{word} {way}\n" for way in ("print", "stderr", "log", "write", "child"))


def test_a_functions_output_is_kept_in_order_and_has_nothing_of_other_jobs(pool):
    plain, kept = pool.queue(), pool.queue().options(capture_output=True)
    ran = {}
    for word, queue in {"one": kept, "two": plain, "three": pool.queue("kept"), "four": plain}.items():
        ran[word] = queue.enqueue(jobs.chatter, word)
        result_of(ran[word])
    assert len({job.return_value() for job in ran.values()}) == 1  # one warm process
    for word in ("one", "three"):
        assert output_of(pool, ran[word]) == f"{chatter_of(word)}{word} printf"
        assert chatter_of(word) in pool.log_of(pool.node)
    assert "four child" in pool.log_of(pool.node)
    with pytest.raises(InputError, match="capture_output=True"):
        output_of(pool, ran["two"])


@pytest.mark.parametrize("how", ["raise", "exit", "kill"])
def test_the_output_of_a_function_that_fails_or_dies_is_kept(pool, how):
    wait_status(job := pool.queue("kept").enqueue(jobs.chatter, how, how), "failed")
    assert output_of(pool, job) == chatter_of(how)


def test_a_functions_output_can_be_followed_from_before_its_start(pool, tmp_path):
    job = pool.queue("kept").enqueue(jobs.print_around, str(tmp_path / "gate"))
    chunks, seen = pool.client.output(job.id, follow=True), b""
    while seen != b"before\n":
        seen += next(chunks)
    (tmp_path / "gate").touch()
    assert b"".join(chunks) == b"after\n"


def test_more_than_a_pipe_holds_can_be_written_with_the_gil_held(pool):
    wait_status(job := pool.queue("kept").enqueue(jobs.shout, 200_000), "finished")
    assert output_of(pool, job) == "x" * 200_000


def test_a_child_that_outlives_its_job_prints_to_the_worker_alone(pool, tmp_path):
    wait_status(job := pool.queue("kept").enqueue(jobs.leave_a_child, str(tmp_path / "gate")), "finished")
    (tmp_path / "gate").touch()
    wait_for(lambda: "straggler" in pool.log_of(pool.node))
    assert output_of(pool, job) == ""


def start_each_kind(pool, folder, limit_s, then):
    """Each runs until `folder` has a gate. `then` is called as soon as it has begun."""
    queue, gate, ids = pool.queue(), str(folder / "gate"), {}
    script = 'touch "$0"; while [ ! -e "$1" ]; do sleep 0.05; done'
    starts = {
        "plain": lambda *args: queue.enqueue(jobs.begin_and_wait, *args, job_timeout=limit_s).id,
        "rq": lambda *args: queue.enqueue(jobs.begin_and_wait, *args, job_timeout=limit_s, **ON_RQS_PATH).id,
        "async": lambda *args: queue.enqueue(jobs.begin_and_await, *args, job_timeout=limit_s).id,
        "deaf": lambda *args: queue.enqueue(jobs.begin_deaf, *args, job_timeout=limit_s).id,
        "gang": lambda *args: (
            queue.options(members=2).enqueue(jobs.begin_and_wait, *args, job_timeout=limit_s).id
        ),
        "program": lambda *args: pool.client.submit(["sh", "-c", script, *args], time_limit=limit_s),
    }
    for kind, start in starts.items():
        ids[kind] = start(str(folder / kind), gate)
        wait_for((folder / kind).exists)
        then(ids[kind])
    return ids


def set_limit(pool, job_id, seconds):
    assert update_jobs(Link(pool.redis), [job_id], Change(time_limit_ms=1000 * seconds), "tester") == {}


def test_a_lengthened_job_outlives_its_first_limit_and_the_grace_after_it(pool, tmp_path):
    ids = start_each_kind(pool, tmp_path, 2, lambda job_id: set_limit(pool, job_id, 600))
    left_alone = pool.queue().enqueue(
        jobs.begin_deaf, str(tmp_path / "b"), str(tmp_path / "gate"), job_timeout=2
    )
    assert cause_of(pool, left_alone.id) == "time_limit"
    (tmp_path / "gate").touch()
    assert {kind: cause_of(pool, job_id) for kind, job_id in ids.items()} == dict.fromkeys(ids)


def test_a_shortened_job_fails_at_its_new_limit(pool, tmp_path):
    ids = start_each_kind(pool, tmp_path, 600, lambda job_id: set_limit(pool, job_id, 1))
    assert {kind: cause_of(pool, job_id) for kind, job_id in ids.items()} == dict.fromkeys(ids, "time_limit")
    errors = {kind: pool.queue().fetch_job(job_id).latest_result().exc_string for kind, job_id in ids.items()}
    assert all("(1 seconds)" in errors[kind] for kind in ("plain", "rq", "async", "gang"))
    assert "time limit of 1 s" in errors["program"]
    assert "killed" in errors["deaf"]
    assert pool.client.wait(ids["program"]) == 124
