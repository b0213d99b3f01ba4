"""A job finds its warm process as a fresh one would be."""

import signal
import sys
from pathlib import Path

import pytest

from support import jobs, untidy_jobs
from support.pool import alive, result_of, wait_for

BOTH_WAYS = pytest.mark.parametrize("settings", [{}, {"group_id": "g"}], ids=["plain", "through RQ"])


@pytest.fixture(scope="module")
def pool(module_pool):
    module_pool.scheduler(wait=False)
    module_pool.worker("n1", "cpu=1", "default", "--processes=1", f"--path={module_pool.folder}")
    return module_pool


@pytest.fixture
def settings():
    return {}


@pytest.fixture
def end(pool, settings):
    def end(function, *args, timeout=20, **kwargs):
        queue = pool.queue()
        return result_of(queue.enqueue_job(queue.create_job(function, args, kwargs, timeout, **settings)))

    return end


@pytest.fixture
def run(end):
    def run(*args, **kwargs):
        result = end(*args, **kwargs)
        assert result.exc_string is None, result.exc_string
        return result.return_value

    return run


@pytest.fixture(scope="module")
def fresh(pool):
    return result_of(pool.queue().enqueue(untidy_jobs.look)).return_value


PUT_BACK = [
    "sys.stdin = sys.stdout = sys.stderr = io.StringIO()",
    "sys.stdout = None",
    "sys.stdout.reconfigure(encoding='ascii', errors='ignore', line_buffering=True)",
    "os.dup2(os.open(os.devnull, os.O_WRONLY), 1)",
    "os.set_blocking(0, False); os.set_blocking(2, False); os.set_inheritable(1, False)",
    "for n in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM): signal.signal(n, signal.SIG_IGN)",
    "signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
    "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); os.kill(os.getpid(), signal.SIGUSR1)",
    "signal.set_wakeup_fd(os.pipe2(os.O_NONBLOCK)[1])",
    "signal.setitimer(signal.ITIMER_PROF, 50); signal.setitimer(signal.ITIMER_VIRTUAL, 50, 1)",
    "asyncio.run(asyncio.sleep(0))",
    "loop = asyncio.new_event_loop(); asyncio.set_event_loop(loop); loop.close()",
    "asyncio.set_event_loop_policy(asyncio.DefaultEventLoopPolicy())",
]
BEYOND_REPAIR = [
    "sys.stdin.close()",
    "sys.stderr.close()",
    "sys.stdout.detach()",
    "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
    "sys.stdout = open(1, 'w')",
    "del sys.stdout",
    "os.close(0)",
    "os.close(2)",
    "asyncio.get_event_loop().close()",
    "asyncio.get_event_loop().stop()",
]


@BOTH_WAYS
@pytest.mark.parametrize("source", PUT_BACK + BEYOND_REPAIR)
def test_what_a_job_changes_does_not_reach_the_next(fresh, run, source):
    run(untidy_jobs.echo, 1)
    process = run(untidy_jobs.run, source)
    assert run(untidy_jobs.look) == fresh
    assert (run(jobs.pid) == process) == (source in PUT_BACK)


@BOTH_WAYS
def test_what_an_import_sets_up_lasts_for_its_modules_jobs(pool, fresh, run, settings):
    module = f"setting_up_{len(settings)}"
    (pool.folder / f"{module}.py").write_text(
        "import signal, sys\n"
        "signal.signal(signal.SIGUSR2, signal.SIG_IGN)\n"
        "sys.stdout.reconfigure(errors='namereplace')\n"
        "def look():\n"
        "    return signal.signal(signal.SIGUSR2, signal.SIG_DFL), sys.stdout.errors\n"
    )
    run(untidy_jobs.look)
    for _ in range(2):
        assert run(f"{module}.look") == (signal.SIG_IGN, "namereplace")
        assert run(untidy_jobs.look)["handlers"] == fresh["handlers"]
    run(untidy_jobs.run, "sys.stdout.close()")


@BOTH_WAYS
def test_async_jobs_share_a_client_and_its_task(run):
    first = run(untidy_jobs.echo, "a")
    run(untidy_jobs.run, "asyncio.run(asyncio.sleep(0))")
    second = run(untidy_jobs.echo, "b")
    assert second[:2] == ("b", first[1])
    assert second[2] != first[2]


@BOTH_WAYS
@pytest.mark.parametrize("started", [True, False])
def test_a_task_that_nothing_holds_ends_with_its_job(run, started):
    process, _ = run(untidy_jobs.leave_a_task, started=started)
    assert run(untidy_jobs.other_tasks) == (process, 0, ["ended"])


def test_a_task_that_only_the_jobs_own_gather_holds_ends_with_it(run):
    process = run(untidy_jobs.leave_a_sibling)
    assert run(untidy_jobs.other_tasks) == (process, 0, ["ended"])


def test_a_task_that_a_clients_task_awaits_goes_on(run):
    run(untidy_jobs.start_a_supervisor)
    assert run(untidy_jobs.stop_the_supervisor)


def test_a_program_does_not_get_the_signal_handling_of_an_import(pool, run):
    (pool.folder / "ignoring.py").write_text(
        "import signal\n"
        "for number in (signal.SIGCHLD, signal.SIGUSR1):\n"
        "    signal.signal(number, signal.SIG_IGN)\n"
        "def work(): pass\n"
    )
    run("ignoring.work")
    job = pool.queue().fetch_job(pool.client.submit(["sh", "-c", "kill -USR1 $$"]))
    assert f"exited with code {128 + signal.SIGUSR1}" in str(result_of(job).exc_string)


def test_an_async_jobs_signal_handler_ends_with_it(fresh, run):
    run(untidy_jobs.handle_a_signal)
    assert run(untidy_jobs.look) == fresh


@pytest.mark.parametrize(
    ("where", "settings"), [("loop", {}), ("thread", {}), ("callback", {}), ("callback", {"group_id": "g"})]
)
def test_a_time_limit_inside_the_loop_leaves_nothing_running(end, run, where):
    process = run(untidy_jobs.echo, 1)[1]
    assert "maximum timeout value (1 seconds)" in end(untidy_jobs.hang, where, timeout=1).exc_string
    wait_for(lambda: not alive(process))
    assert run(untidy_jobs.echo, 2)[0] == 2


@BOTH_WAYS
def test_only_a_failed_jobs_own_busy_thread_ends_the_process(end, run):
    start = "threading.Thread(target=time.sleep, args=(600,)).start()"
    process = run(untidy_jobs.run, start)
    run(untidy_jobs.echo, 1)
    assert "ValueError" in end(untidy_jobs.fail_in_a_thread).exc_string
    assert run(jobs.pid) == process
    assert "ZeroDivisionError" in end(untidy_jobs.run, f"{start}; 1 / 0").exc_string
    wait_for(lambda: not alive(process))


def test_a_failed_jobs_thread_counts_though_threading_does_not_know_it(end, run):
    process = run(jobs.pid)
    end(
        untidy_jobs.run,
        "import _thread; _thread.start_new_thread(time.sleep, (600,)); time.sleep(0.1); 1 / 0",
    )
    assert run(jobs.pid) != process


@BOTH_WAYS
def test_a_function_that_keeps_failing_among_successes_gets_a_new_process(end, run):
    run(untidy_jobs.query)
    run(untidy_jobs.run, "jobs._client['dead'] = True")
    failed = []
    for _ in range(5):
        failed.append(bool(end(untidy_jobs.query).exc_string))
        run(jobs.pid)
    assert failed == [True, True, True, False, False]


def test_failures_that_a_new_process_does_not_cure_replace_it_ever_more_rarely(pool, run):
    run(jobs.pid)
    failing = [pool.queue().enqueue(untidy_jobs.fail_with_pid) for _ in range(22)]
    pids = [result_of(job).exc_string.split()[-1] for job in failing]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [3, 6, 12, 1]


SCRIPT = """
import os, admitq, redis
admitq.Worker(["script"], connection=redis.Redis.from_url(os.environ["ADMITQ_URL"])).work()
"""


@pytest.mark.parametrize("queue", ["default", "rq", "script"])
def test_a_job_that_launches_its_command_line_again_gets_one_line_of_error(pool, queue):
    if queue == "rq":
        program = str(Path(sys.executable).with_name("rq"))
        pool.spawn([program, "worker", "-w", "admitq.Worker", "--url", pool.url, "rq"])
    if queue == "script":
        (script := pool.folder / "own_worker.py").write_text(SCRIPT)
        pool.spawn([sys.executable, str(script)])
    code, output = result_of(pool.queue(queue).enqueue(untidy_jobs.relaunch)).return_value
    assert (code, len(output.splitlines())) == (1, 1)
    assert "second node" in output


def test_a_job_may_start_the_same_command_line_in_another_pool(pool, run):
    other = pool.url.rpartition("/")[0] + "/1"
    pool.spawn([sys.executable, "-m", "admitq", "scheduler", "--url", other])
    assert run(untidy_jobs.relaunch_in, other, timeout=60) == 0
