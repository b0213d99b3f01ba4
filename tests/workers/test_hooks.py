from contextlib import asynccontextmanager

import pytest
import rq

import admitq
from support.pool import result_of

JOBS = "support.hooked"
WRAPPED = ["outer sees None", "inner begins", "job", "inner ends", "outer ends"]


@pytest.fixture(scope="module")
def pool(module_pool):
    module_pool.scheduler({"queues": {"default": {"stop_grace": "300ms"}}}, wait=False)
    module_pool.worker("n1", "cpu=2", "--preload", JOBS, env={"HOOK_NOTES": str(module_pool.folder)})
    return module_pool


def notes(pool, job_id):
    return (pool.folder / job_id).read_text().splitlines()


@pytest.fixture(params=["fast path", "RQ's path"])
def queue(pool, request):
    return pool.queue().options(capture_output=request.param == "RQ's path")


@pytest.mark.parametrize("function", ["look", "look_later"])
def test_hooks_nest_in_order_and_their_variables_reach_this_job_alone(pool, queue, function):
    for _ in range(2):
        job = queue.enqueue(f"{JOBS}.{function}")
        assert result_of(job).return_value == job.id
        assert notes(pool, job.id) == WRAPPED


@pytest.mark.parametrize(("function", "error"), [("fail", "LookupError"), ("missing", "ValueError")])
def test_a_hook_sees_the_failure_and_cannot_hide_it(pool, queue, function, error):
    job = queue.enqueue(f"{JOBS}.{function}")
    text = result_of(job).exc_string
    assert error in text and "around_job hook" not in text
    assert f"outer caught {error}" in notes(pool, job.id)


def test_each_member_of_a_gang_is_wrapped(pool):
    job = pool.queue().options(members=2).enqueue(f"{JOBS}.look")
    assert result_of(job).return_value == job.id
    assert sorted(notes(pool, job.id)) == sorted(WRAPPED * 2)


def test_an_executors_call_is_wrapped(pool):
    with admitq.Executor(url=pool.url) as executor:
        job_id = executor.submit(eval, f"__import__('importlib').import_module('{JOBS}').look()").result(45)
    assert notes(pool, job_id) == WRAPPED


def test_a_jobs_fork_does_not_leave_the_hooks_a_second_time(pool, queue):
    job = queue.enqueue(f"{JOBS}.fork")
    result_of(job)
    assert notes(pool, job.id) == WRAPPED


@pytest.mark.parametrize(("fault", "when"), [("enter-raises", "before"), ("exit-raises", "after")])
def test_a_hook_that_raises_fails_the_job_and_is_named(pool, name, fault, when):
    job = pool.queue().enqueue(f"{JOBS}.look", job_id=f"{name}-{fault}")
    assert f"The around_job hook {JOBS}.inner raised this {when} the job." in result_of(job).exc_string
    assert "outer caught KeyError" in notes(pool, job.id)
    assert ("job" in notes(pool, job.id)) == (when == "after")


def test_what_a_process_sets_up_once_lasts_through_its_jobs(pool):
    found = []
    for _ in range(3):
        found.append(result_of(pool.queue().enqueue(f"{JOBS}.surroundings")).return_value)
    assert {facts[:4] for facts in found} == {(True, "yes", True, 1)}
    assert len({facts[4][0] for facts in found}) < 3
    program = pool.cli("run", "--", "printenv", "PREPARED")
    assert "yes" in program.stdout


def test_a_failed_or_stuck_start_fails_one_job_and_the_next_runs(pool, name):
    flags = ("--preload", JOBS, "--label", f"own={name}")
    worker = pool.worker(name, "cpu=1", *flags, env={"HOOK_NOTES": str(pool.folder)})
    queue = pool.queue().options(labels={"own": name})
    raised = queue.enqueue(f"{JOBS}.look", job_id=f"{name}-start-raises")
    stuck = queue.enqueue(f"{JOBS}.look", job_id=f"{name}-start-hangs", job_timeout=1)
    sound = queue.enqueue(f"{JOBS}.look")
    assert f"no model\nThe on_process_start hook {JOBS}.prepare raised" in result_of(raised).exc_string
    assert result_of(stuck).type == rq.results.Result.Type.FAILED
    assert result_of(sound).return_value == sound.id
    worker.terminate()


def test_a_hook_of_the_wrong_kind_is_refused_at_once():
    def generator(job):
        yield

    @asynccontextmanager
    async def awaiting(job):
        yield

    for hook, words in ((generator, "contextmanager"), (awaiting, "is async"), (3, "takes a function")):
        with pytest.raises(admitq.InputError, match=words):
            admitq.around_job(hook)
