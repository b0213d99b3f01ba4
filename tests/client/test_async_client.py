"""`AsyncClient.enqueue` and `result`."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from rq import Retry

from admitq import AsyncClient, InputError, Job, JobFailedError, RejectedError, UnavailableError
from admitq.client import threads
from support import async_client_jobs, jobs
from support.pool import PATIENCE_S

NOWHERE = {"labels": {"zone": "nowhere"}}


@pytest.fixture(scope="module")
def live(module_pool):
    module_pool.start({"queues": {"small": {"max": {"cpu": 1}}}}, n1="cpu=2")
    return module_pool


@pytest.fixture
def run(live):
    def run(use, **settings):
        async def main():
            async with asyncio.timeout(PATIENCE_S), AsyncClient(live.url, **settings) as client:
                return await use(client)

        return asyncio.run(main())

    return run


def test_a_job_takes_arguments_and_the_options_of_admitq_and_rq(live, run, name):
    async def use(client):
        options = {"priority": 7, "job_id": name, "job_timeout": 20, "result_ttl": 900}
        function = "support.async_client_jobs.echo"
        job = await client.enqueue(function, 1, queue="mail", options=options, kwargs={"ttl": 2})
        return job, await client.result(job), await client.result(job, timeout=0)

    assert run(use, actor="shop") == (name, ((1,), {"ttl": 2}), ((1,), {"ttl": 2}))
    event = live.events(name)[0]
    assert [event[it] for it in ("queue", "priority", "time_limit_ms", "actor")] == [
        "mail",
        7,
        20_000,
        "shop",
    ]
    assert Job.fetch(name, live.redis).result_ttl == 900


def test_a_result_outlasts_retries(run):
    async def use(client):
        job = await client.enqueue(async_client_jobs.succeed_last, options={"retry": Retry(3, [0, 1, 0])})
        return await client.result(job)

    assert run(use) == "at last"


@pytest.mark.parametrize(
    ("function", "given", "kind", "words"),
    [
        (jobs.fail, {}, JobFailedError, r"(?s)ValueError: boom.*jobs\.py.*in fail"),
        ("support.async_client_jobs.Unreadable", {}, JobFailedError, "cannot be read"),
        (jobs.pid, {"queue": "small", "options": {"resources": {"cpu": 2}}}, RejectedError, "max"),
        (jobs.pid, {"options": NOWHERE | {"max_wait": 0}}, JobFailedError, "expired"),
    ],
)
def test_a_job_with_no_value_raises_why(run, function, given, kind, words):
    async def use(client):
        job = await client.enqueue(function, **given)
        with pytest.raises(kind, match=words):
            await client.result(job)

    run(use)


def test_a_cancelled_or_unknown_job_raises(live, run):
    async def use(client):
        job = await client.enqueue(jobs.pid, options=NOWHERE)
        waiter = asyncio.create_task(client.result(job))
        await asyncio.to_thread(live.client.cancel, job)
        with pytest.raises(JobFailedError, match="was cancelled"):
            await waiter
        for unknown in ("nobody", f"{job}:dependents"):
            with pytest.raises(JobFailedError, match="there is no job"):
                await client.result(unknown)

    run(use)


def test_thousands_of_waits_share_a_thread_and_each_can_give_up_alone(run, gate):
    async def use(client):
        before = threading.active_count()
        held = await client.enqueue(jobs.hold, str(gate), "held")
        sums = await asyncio.gather(*(client.enqueue(jobs.add, n, 1) for n in range(50)))
        waits = [asyncio.create_task(client.result(held)) for _ in range(3000)]
        with pytest.raises(TimeoutError):
            await client.result(held, timeout=0.01)
        for wait in waits[::2]:
            wait.cancel()
        assert threading.active_count() <= before + 5
        gate.touch()
        assert await asyncio.gather(*waits[1::2]) == ["held"] * 1500
        assert await asyncio.gather(*map(client.result, sums)) == list(range(1, 51))

    run(use)


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.enqueue(5),
        lambda client: client.result(""),
        lambda client: client.admit("").__aenter__(),
    ],
    ids=["enqueue", "result", "admit"],
)
def test_a_burst_of_calls_is_spread_over_many_turns_of_the_loop(run, call):
    async def use(client):
        # Each is refused in its first step, so its end tells when that was.
        calls, done = [asyncio.create_task(call(client)) for _ in range(300)], [0]
        while done[-1] < len(calls):
            await asyncio.sleep(0)
            done.append(sum(task.done() for task in calls))
        assert {type(task.exception()) for task in calls} == {InputError}
        return max(after - before for before, after in pairwise(done))

    assert run(use) <= 32


def test_closing_finishes_a_burst_of_enqueues(live, run, name):
    async def use(client):
        calls = asyncio.gather(*(client.enqueue(jobs.pid, options={"job_id": job}) for job in ids))
        await asyncio.sleep(0)
        await client.aclose()
        assert all(Job.exists(job, live.redis) for job in ids)
        await calls

    ids = [f"{name}-{n}" for n in range(100)]
    run(use)


def test_closing_ends_the_waits(live, run):
    async def use(client):
        job = await client.enqueue(jobs.pid, options=NOWHERE)
        wait = asyncio.create_task(client.result(job))
        await asyncio.sleep(0)
        await client.aclose()
        with pytest.raises(UnavailableError, match="closed"):
            await wait
        return job

    live.client.cancel(run(use))


@pytest.mark.parametrize(
    "given", [{"options": {"priorty": 1}}, {"options": {"pipeline": 1}}, {"kwargs": [1]}, {"queue": ""}]
)
def test_bad_input_is_refused(run, given):
    with pytest.raises(InputError):
        run(lambda client: client.enqueue(jobs.pid, **given))


def test_a_frozen_redis_leaves_the_loop_and_its_executor_free(live):
    class Unusable(ThreadPoolExecutor):
        def submit(self, *_):
            raise AssertionError("the default executor was used")

    async def main():
        asyncio.get_running_loop().set_default_executor(Unusable())
        client, other = AsyncClient(live.url), AsyncClient(live.url)
        enqueues = [asyncio.create_task(client.enqueue(jobs.add, n, n)) for n in range(100)]
        with pytest.raises(TimeoutError):
            await other.result("any", timeout=0.3)
        await other.aclose()
        assert not any(task.done() for task in enqueues)  # so none has held the loop until its timeout
        for task in enqueues[1:]:
            task.cancel()
        live.server.process.send_signal(signal.SIGCONT)
        async with client:
            return await client.result(await enqueues[0], PATIENCE_S)

    live.server.process.send_signal(signal.SIGSTOP)
    try:
        assert asyncio.run(main()) == 0
    finally:
        live.server.process.send_signal(signal.SIGCONT)


def test_calls_in_line_behind_one_that_timed_out_fail_with_it(monkeypatch):
    monkeypatch.setattr(threads, "TIMEOUT_S", 0)
    line, tries, all_asked = threads.Threads(1), [], threading.Event()

    def time_out():
        tries.append(all_asked.wait())
        time.sleep(0.001)
        raise UnavailableError("frozen")

    async def main():
        calls = [asyncio.create_task(line.run(time_out)) for _ in range(20)]
        await asyncio.sleep(0)
        all_asked.set()
        return await asyncio.gather(*calls, return_exceptions=True), await line.run(lambda: "back")

    errors, later = asyncio.run(main())
    line.close()
    assert ([str(error) for error in errors], len(tries), later) == (["frozen"] * 20, 1, "back")
