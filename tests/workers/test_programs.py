"""Programs as jobs: `submit`, `output`, and their exit codes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from admitq import InputError, Job
from admitq.local.children import admitq_command
from admitq.workers.output import KEPT_BYTES
from support.node_jobs import exists
from support.pool import wait_for, wait_status


@pytest.fixture(scope="module")
def shared(module_pool):
    config = {"queues": {"small": {"max": {"cpu": 1}}, "hasty": {"stop_grace": "300ms"}, "team/a": {}}}
    module_pool.start(config, n1="cpu=2,gpu=1")
    return module_pool


def shell(pool, script, *arguments, **options):
    return pool.client.submit(["sh", "-c", script, "sh", *map(str, arguments)], **options)


def printed(pool, job):
    return b"".join(pool.client.output(job))


def test_arguments_arrive_as_they_are_and_wait_exits_with_the_programs_code(shared):
    words = ["two words", "", "$HOME", "*", "a;b", "'\"", "-q", "--wait", "--help", "--", "é\n猫"]
    script = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    done = shared.cli("submit", "--wait", "--", sys.executable, "-c", script, *words, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (7, 1)
    assert json.loads(shared.cli("output", done.stdout.strip()).stdout) == words


def test_a_program_runs_in_the_workers_folder_and_environment_whatever_ran_before(shared, tmp_path):
    script = f"import os; os.chdir({str(tmp_path)!r}); os.environ['LEFT'] = 'over'; del os.environ['PATH']"
    wait_status(shared.queue().enqueue("builtins.exec", script), "finished")
    job = shell(shared, 'pwd -P; echo "$LEFT|$RQ_WORKER_ID|$PATH"')
    assert shared.client.wait(job) == 0
    assert printed(shared, job).decode() == f"{Path.cwd()}\n|n1|{shared.env['PATH']}\n"


def test_a_program_gets_its_devices_no_input_and_no_time_limit(shared):
    script = "cat; echo $CUDA_VISIBLE_DEVICES; echo err >&2; printf '\\377'"
    job = shared.cli("submit", "-r", "gpu=1", "--wait", "--", "sh", "-c", script).stdout.strip()
    assert printed(shared, job) == b"0\nerr\n\xff"
    assert shared.events(job)[0].get("time_limit_ms") is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-q", "small", "-r", "cpu=2"], "above the max of 1"),
        (["-q", "team"], "use one such as team/a"),
        (["-r", "gpu=lots"], "lots"),
    ],
)
def test_an_impossible_request_gets_one_line(shared, flags, cause):
    done = shared.cli("submit", *flags, "--", "true", check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr


def test_a_request_that_no_present_node_could_hold_waits_and_says_so(shared):
    done = shared.cli("submit", "-r", "gpu=64", "--", "true")
    assert "the job waits" in done.stderr
    shared.client.cancel(done.stdout.strip())
    assert shared.client.wait(done.stdout.strip()) == 1


@pytest.mark.parametrize("command", ["echo hello", [], ["echo", "a\0b"], ["echo", "x" * 200_000], [1]])
def test_arguments_that_no_program_could_be_given_are_refused(shared, command):
    with pytest.raises(InputError, match="the program"):
        shared.client.submit(command)


@pytest.mark.parametrize(
    ("command", "code", "text"),
    [
        (["no-such-program"], 127, b"admitq: cannot run no-such-program: No such file or directory\n"),
        (["/"], 126, b"admitq: cannot run /: Permission denied\n"),
        (["sh", "-c", "kill -9 $$"], 137, b""),
    ],
)
def test_exit_codes_are_a_shells(shared, command, code, text):
    job = shared.client.submit(command)
    assert (shared.client.wait(job), printed(shared, job)) == (code, text)


def test_a_requeued_program_reports_its_latest_code(shared, tmp_path):
    job = shell(shared, '[ -e "$1" ] && exit 4; touch "$1"; exit 3', tmp_path / "ran")
    assert shared.client.wait(job) == 3
    Job.fetch(job, shared.redis).requeue()
    assert shared.client.wait(job) == 4


def test_follow_shows_output_as_it_comes_and_ends_with_the_job(shared, tmp_path):
    job = shell(shared, 'echo first; until [ -e "$1" ]; do sleep 0.05; done; echo last', tmp_path / "gate")
    command = admitq_command("output", job, "--follow")
    with subprocess.Popen(command, env=shared.env, stdout=subprocess.PIPE) as follower:
        first = follower.stdout.readline()
        (tmp_path / "gate").touch()
        assert (first, follower.stdout.read(), follower.wait()) == (b"first\n", b"last\n", 0)


def test_only_the_end_of_a_flood_is_kept_and_the_gap_is_shown(shared):
    size = 5 * KEPT_BYTES
    job = shell(shared, f"head -c {size} /dev/zero; printf end")
    assert shared.client.wait(job) == 0
    gap, kept = printed(shared, job).split(b"\n")
    assert KEPT_BYTES <= len(kept) <= 1.01 * KEPT_BYTES
    assert kept.lstrip(b"\0") == b"end"
    assert gap.decode() == f"[admitq: {size + 3 - len(kept):,} bytes of output were dropped here]"
    assert shared.redis.ttl(f"admitq:output:{job}") > 0


def test_output_tells_a_function_and_an_unknown_job_from_a_silent_program(shared):
    function = shared.queue().enqueue("os.getpid")
    for job, message in {function.id: "Python function", "nothing": "there is no job"}.items():
        with pytest.raises(InputError, match=message):
            printed(shared, job)


def test_what_a_program_leaves_running_ends_with_it(shared):
    job = shell(shared, "sleep 300 & echo $!")
    assert shared.client.wait(job) == 0
    wait_for(lambda: not exists(int(printed(shared, job))))


SAVES = """
[ -e "$1" ] && { echo resumed; exit 0; }
trap 'touch "$1"; echo saved; exit $2' TERM
echo ready
sleep 300 & wait
"""


@pytest.mark.parametrize(("code", "text"), [(1, b"ready\nsaved\nresumed\n"), (0, b"ready\nsaved\n")])
def test_an_evicted_program_gets_sigterm_and_has_finished_only_if_it_exits_0(shared, tmp_path, code, text):
    job = shell(shared, SAVES, tmp_path / "checkpoint", code)
    wait_for(lambda: printed(shared, job))
    shared.client.evict(job)
    assert (shared.client.wait(job), printed(shared, job)) == (0, text)


def test_a_program_under_a_shell_has_time_to_save(shared, tmp_path):
    slow = SAVES.replace("trap '", "trap 'sleep 0.6; ")
    job = shell(shared, 'sh -c "$1" sh "$2" 1; exit $?', slow, tmp_path / "checkpoint")
    wait_for(lambda: printed(shared, job))
    shared.client.evict(job)
    assert (shared.client.wait(job), printed(shared, job)) == (0, b"ready\nsaved\nresumed\n")


def test_a_program_can_save_at_its_time_limit_and_then_has_failed(shared, tmp_path):
    job = shell(shared, SAVES, tmp_path / "checkpoint", 0, time_limit=2)
    assert (shared.client.wait(job), printed(shared, job)) == (124, b"ready\nsaved\n")
    assert "time limit" in Job.fetch(job, shared.redis).latest_result().exc_string


def test_a_program_that_ignores_its_time_limit_is_killed(shared):
    job = shell(shared, "trap '' TERM; echo $$; sleep 300", queue="hasty", time_limit=2)
    assert (shared.client.wait(job), exists(int(printed(shared, job)))) == (124, False)


def test_a_gang_of_programs_shares_one_output_and_exits_as_the_member_that_failed(shared):
    job = shell(shared, "echo $RANK/$WORLD_SIZE", members=2)
    assert (shared.client.wait(job), sorted(printed(shared, job).split())) == (0, [b"0/2", b"1/2"])
    job = shell(shared, "[ $RANK = 1 ] && exit 5; sleep 300", members=2)
    assert shared.client.wait(job) == 5


def test_a_follower_and_the_output_outlast_a_restart_of_redis(pool, tmp_path):
    pool.start(n1="cpu=1")
    script = 'echo before; until [ -e "$1" ]; do sleep 0.05; done; echo during; touch "$2"; exit 3'
    job = shell(pool, script, tmp_path / "gate", tmp_path / "done")
    follower = pool.spawn(admitq_command("output", job, "--follow"))
    wait_for(lambda: pool.log_of(follower))
    pool.server.stop()
    (tmp_path / "gate").touch()
    wait_for((tmp_path / "done").exists)
    pool.server.start()
    assert (follower.wait(45), pool.log_of(follower), pool.client.wait(job)) == (0, "before\nduring\n", 3)
