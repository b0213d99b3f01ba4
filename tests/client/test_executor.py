"""`Executor` on a live pool, whose worker was started in another folder."""

import asyncio
import json
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent import futures
from functools import partial

import pytest
import rq
from rq.timeouts import JobTimeoutException

import admitq
from support.pool import PATIENCE_S, wait_for

CONFIG = {"queues": {"default": {"stop_grace": "1s"}, "short": {"max_time_limit": "1s"}}}
NOWHERE = {"labels": {"zone": "nowhere"}}


@pytest.fixture(scope="module")
def live(module_pool):
    module_pool.start(CONFIG, n1="cpu=2")
    return module_pool


@pytest.fixture
def executor(live):
    made = admitq.Executor(live.url)
    yield made
    made.shutdown(wait=False, cancel_futures=True)


def held_by(gate):
    def hold():
        while not gate.exists():
            time.sleep(0.01)
        return admitq.current_grant().attempt

    return hold


def error_of(future):
    return future.exception(PATIENCE_S)


def script(live, folder, source):
    (folder / "script.py").write_text(textwrap.dedent(source))
    env = live.env | {"PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.Popen(
        [sys.executable, "script.py"], cwd=folder, env=env, stdout=subprocess.PIPE, text=True
    )


def test_closures_keywords_and_coroutines_run_and_leave_nothing_behind(live, executor):
    async def later(x):
        await asyncio.sleep(0)
        return x + base

    base = 10
    made = [
        executor.submit(lambda fn, timeout, job_id: (fn, timeout, job_id), fn=1, timeout=2, job_id=3),
        executor.submit(later, 1),
        executor.submit(lambda: None),
        executor.submit(bytes, 300_000),
    ]
    assert [it.result(PATIENCE_S) for it in made] == [(1, 2, 3), 11, None, bytes(300_000)]
    assert not [key for it in made for key in live.redis.keys(f"*{it.job_id}*")]
    assert not live.redis.zcard("rq:finished:default")

    async def awaited():
        return await asyncio.get_running_loop().run_in_executor(executor, pow, 2, 5)

    assert asyncio.run(awaited()) == 32


def test_a_job_has_its_functions_name_no_time_limit_and_no_argument_in_the_log(live):
    with admitq.Executor(live.url, priority=3) as executor:
        future = executor.submit(partial(json.dumps, "hush-hush"))
    enqueued = live.events(future.job_id)[0]
    assert (enqueued["name"], enqueued["time_limit_ms"], enqueued["priority"]) == ("json.dumps", None, 3)
    assert (enqueued["launched"], enqueued["v"]) == (True, 2)  # which keeps it from older nodes
    assert "hush-hush" not in json.dumps(live.events())
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(print)


def test_an_exception_is_raised_as_itself_and_fails_the_job(live, executor):
    class Refusal(Exception):
        def __init__(self, code, *, who):
            super().__init__(f"{who} says {code}")
            self.code = code

    def refuse():
        raise Refusal(7, who="it")

    error = error_of(future := executor.submit(refuse))
    assert (type(error), str(error), error.code) == (Refusal, "it says 7", 7)
    assert 'in refuse\n    raise Refusal(7, who="it")' in str(error.__cause__)
    assert wait_for(lambda: live.client.find(future.job_id).cause) == "Refusal"
    assert "it says 7" in live.client.why(future.job_id).message
    assert error_of(executor.submit(sys.exit, 3)).code == 3


def test_what_cannot_travel_ends_its_future_with_the_reason(executor):
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    def raise_with(make):
        raise KeyError(make())

    for call, kind, words in [
        ((print, threading.Lock()), pickle.PicklingError, "arguments cannot be pickled"),
        ((print, Unreadable()), pickle.UnpicklingError, "cannot be unpickled on node n1"),
        ((threading.Lock,), pickle.PicklingError, "result cannot be pickled"),
        ((Unreadable,), pickle.UnpicklingError, "result of job"),
        ((raise_with, threading.Lock), admitq.JobFailedError, "cannot be pickled"),
        ((raise_with, Unreadable), admitq.JobFailedError, "raised KeyError"),
    ]:
        error = error_of(executor.submit(*call))
        assert type(error) is kind and words in str(error), error


def test_a_crash_a_rejection_an_expiry_and_a_time_limit_end_the_future(live, executor):
    crashed = executor.submit(os._exit, 9)
    slow = admitq.Executor(live.url, "short").submit(time.sleep, 30)
    rejected = admitq.Executor(live.url, "short", time_limit="1h").submit(print)
    expired = admitq.Executor(live.url, max_wait=0.05, **NOWHERE).submit(print)
    assert type(error_of(crashed)) is admitq.JobFailedError
    assert type(error_of(rejected)) is admitq.RejectedError and "max_time_limit" in str(error_of(rejected))
    assert type(error_of(expired)) is admitq.WaitTimeoutError
    assert type(error_of(slow)) is JobTimeoutException


def test_waiting_jobs_leave_the_pool_however_they_are_cancelled(live):
    executor, called = admitq.Executor(live.url, **NOWHERE), []
    own, outside, deleted, *rest = [executor.submit(print) for _ in range(6)]
    own.add_done_callback(called.append)
    assert not own.running() and own.cancel() and own.cancel() and called == [own]
    live.client.cancel(outside.job_id)
    rq.job.Job.fetch(deleted.job_id, live.redis).delete()
    assert not futures.wait([own, outside, deleted], PATIENCE_S).not_done
    assert outside.cancelled() and "deleted" in str(error_of(deleted))
    executor.shutdown(cancel_futures=True)
    assert all(it.cancelled() for it in rest)
    wait_for(lambda: all((job := live.client.find(it.job_id)) and job.state == "cancelled" for it in rest))
    assert not live.redis.llen("rq:queue:default")


def test_a_running_future_outlasts_an_eviction_and_ends_with_a_cancel(live, executor, gate):
    evicted, cancelled = executor.submit(held_by(gate)), executor.submit(held_by(gate))
    wait_for(lambda: evicted.running() and cancelled.running())
    assert not evicted.cancel()
    live.client.cancel(cancelled.job_id)
    with pytest.raises(futures.CancelledError):
        cancelled.result(PATIENCE_S)
    live.client.evict(evicted.job_id)
    wait_for(lambda: "job_evicted" in live.story(evicted.job_id))
    gate.touch()
    assert evicted.result(PATIENCE_S) == 2


def test_a_job_runs_exactly_if_its_cancel_came_too_late(executor, tmp_path):
    made = []
    for number in range(120):
        made.append(executor.submit(os.mkdir, tmp_path / str(number)))
        time.sleep(number % 6 / 2000)  # to spread the cancels around the start
        made[-1].cancel()
    assert not futures.wait(made, PATIENCE_S).not_done
    executor.submit(print).result(PATIENCE_S)
    assert {int(it.name) for it in tmp_path.iterdir()} == {
        n for n, it in enumerate(made) if not it.cancelled()
    }


def test_map_keeps_the_order_and_cancels_the_rest_at_its_timeout(live, executor):
    assert list(executor.map(lambda a, b: a * b, range(7), range(9), chunksize=3)) == [
        n * n for n in range(7)
    ]
    assert list(executor.map(abs, [])) == []
    with pytest.raises(ZeroDivisionError):
        list(executor.map(lambda n: 1 / n, [1, 0]))
    with admitq.Executor(live.url, **NOWHERE) as stuck, pytest.raises(TimeoutError):
        list(stuck.map(abs, range(5), timeout=0.05))


def test_many_futures_need_no_more_threads_or_connections_than_one(live):
    def used():
        mine = [it for it in live.redis.client_list() if it["name"] == "many"]
        return len(mine), set(threading.enumerate()) - before

    before = set(threading.enumerate())
    executor = admitq.Executor(f"{live.url}{'&' if '?' in live.url else '?'}client_name=many", **NOWHERE)
    made = [executor.submit(abs, n) for n in range(450)]
    connections, threads = used()
    assert 0 < connections <= 4 and len(threads) == 1
    executor.shutdown(cancel_futures=True)
    assert all(it.cancelled() for it in made)
    wait_for(lambda: used() == (0, set()))


def test_a_script_has_its_own_classes_modules_and_folder_and_its_end_waits(live, tmp_path):
    source = """
        import dataclasses, pathlib, admitq, helpers

        scale = 1

        @dataclasses.dataclass
        class Point:
            x: int

            def scaled(self):
                return self.x * scale

        def work(_):
            return Point(helpers.number() + int(pathlib.Path("data").read_text()))

        executor = admitq.Executor()
        points, scale = list(executor.map(work, range(4))), 10
        print({(type(point) is Point, point.scaled()) for point in points})
        executor.submit(work, 0).add_done_callback(lambda future: print(future.result()))
    """
    for folder, number in (("one", 1), ("two", 2), ("one", 30)):
        (here := tmp_path / folder).mkdir(exist_ok=True)
        (here / "data").write_text("100")
        (here / "helpers.py").write_text(f"def number(): return {number}")
        printed, _ = script(live, here, source).communicate(timeout=PATIENCE_S)
        assert printed == f"{{(True, {1000 + 10 * number})}}\nPoint(x={100 + number})\n"


@pytest.mark.parametrize("block", ["with executor:", "if True:"])
def test_ctrl_c_cancels_a_scripts_jobs(live, tmp_path, block):
    source = f"""
        import signal, time, admitq

        signal.signal(signal.SIGINT, signal.default_int_handler)
        executor = admitq.Executor()
        {block}
            made = [executor.submit(time.sleep, 100) for _ in range(4)]
            while not made[0].running():
                time.sleep(0.01)
            print(*(future.job_id for future in made), flush=True)
            made[0].result()
    """
    with script(live, tmp_path, source) as process:
        ids = process.stdout.readline().split()
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == -signal.SIGINT
    wait_for(lambda: [(job := live.client.find(it)) and job.state for it in ids] == ["cancelled"] * 4)


def test_a_future_outlasts_the_loss_of_every_connection(live, executor, gate):
    future = executor.submit(held_by(gate))
    wait_for(future.running)
    live.redis.client_kill_filter(_type="normal")
    gate.touch()
    assert future.result(PATIENCE_S) >= 1


def test_bad_input_and_a_missing_redis_are_told_at_once(tmp_path):
    url = f"unix://{tmp_path}/none.sock"
    for bad in ({"time_limit": 0}, {"gpu": 1}, {"queue": ""}):
        with pytest.raises(admitq.InputError):
            admitq.Executor(url, **bad)
    with admitq.Executor(url) as executor:
        with pytest.raises(admitq.InputError, match="chunksize"):
            executor.map(abs, [1], chunksize=0)
        with pytest.raises(admitq.UnavailableError, match=r"none\.sock"):
            executor.submit(abs, 1)


def test_it_takes_single_resources_as_run_does(live):
    executor = admitq.Executor(live.url, gpus=2, memory="1Gi")
    future = executor.submit(abs, -1)
    assert wait_for(lambda: live.client.job(future.job_id)).resources == {"cpu": 1, "gpu": 2, "memory": 2**30}
    executor.shutdown(cancel_futures=True)
