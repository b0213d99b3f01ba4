"""`admitq run` with --array, --after and --after-any."""

import json
import re

import pytest

from admitq import InputError, RejectedError
from admitq.events.store import keys
from support.pool import wait_for

CONFIG = {"pool": {"max_waiting": 500}, "queues": {"default": {}, "parent/child": {}}}
FLAKY = 'test "$ADMITQ_INDEX" != 2 || test -e mended'
NOWHERE = {"resources": {"tpu": 1}}


@pytest.fixture(scope="module")
def pool(module_pool):
    module_pool.start(CONFIG, n1="cpu=4")
    yield module_pool
    assert module_pool.client.verify().ok


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def shell(pool, script="true", **options):
    return pool.client.run(["sh", "-c", script], **options)


def state(pool, job):
    return pool.client.find(job).state


def test_a_sweep_with_a_failure_is_retried_and_then_its_report_runs(pool, here):
    client = pool.client
    sweep = shell(pool, FLAKY, array="0-4%2")
    report, tidy = shell(pool, after=sweep[:8]), shell(pool, after_any=sweep)
    assert (client.wait(sweep), client.wait(tidy)) == (1, 0)
    assert client.find(sweep[:8]).counts == {"failed": 1, "finished": 4}
    assert client.find(f"{sweep[:8]}_2").cause == client.failures(sweep)[0].cause
    assert "1 failed, 4 finished" in client.why(sweep).message
    assert state(pool, report) == "deferred"
    assert f"index 2 failed. It starts once `admitq retry {sweep}`" in client.why(report).message
    (here / "mended").touch()
    assert client.retry(sweep) is True
    assert client.wait(report) == 0
    assert pool.story(report)[:2] == ["job_deferred", "job_enqueued"]
    started, running = [], 0
    for event in client.log(job=sweep[:8], type="job_admitted,job_released"):
        running += 1 if event["type"] == "job_admitted" else -1
        started += [event["job"][-1]] * (event["type"] == "job_admitted")
        assert running <= 2
    assert "".join(started) == "012342"
    wait_for(lambda: not pool.redis.keys(keys.WAITS) + pool.redis.keys(keys.succeeded("*")))


def test_the_foreground_shows_whole_lines_of_all_jobs_and_fails_if_one_does(pool):
    script = f'printf "job "; sleep 0.3; printf "$ADMITQ_INDEX\\nend"; {FLAKY}'
    done = pool.cli("run", "--array", "1-3", "--", "sh", "-c", script, check=False)
    assert sorted(done.stdout.splitlines()) == ["end"] * 3 + ["job 1", "job 2", "job 3"]
    assert done.returncode == 1
    array = re.search(r"job (\S+)_2 has failed", done.stderr)[1]
    assert b"".join(pool.client.output(array)) == b"job 1\nend\njob 2\nend\njob 3\nend\n"


def test_a_table_has_one_row_for_an_array_and_json_has_its_jobs(pool):
    array, other = shell(pool, array="1-150", **NOWHERE), shell(pool, **NOWHERE)
    table = pool.cli("jobs").stdout
    assert (table.count(array), table.count(other)) == (1, 1)
    assert "150 waiting" in table
    listed = json.loads(pool.cli("jobs", "--array", array[:8], "--json").stdout)
    assert [job["id"] for job in listed] == [f"{array}_{index}" for index in range(1, 151)]
    assert pool.client.why(array).reason == "no_node"
    with pytest.raises(InputError, match="no job"):
        pool.client.why(f"{array}_0")
    assert pool.client.update(array, priority=7)
    assert {job.priority for job in pool.client.jobs(array=array)} == {7}
    assert pool.client.cancel([array, other]).changed == 151
    assert pool.client.find(array).counts == {"cancelled": 150}


def test_evict_and_cancel_reach_an_arrays_running_jobs(pool):
    array = shell(pool, "exec sleep 60", array="0-2%2")
    wait_for(lambda: pool.client.find(array).counts == {"running": 2, "waiting": 1})
    assert pool.client.evict([array]).changed == 2
    assert pool.client.cancel(array) is True
    assert pool.client.wait(array) == 1
    assert pool.client.find(array).counts == {"cancelled": 3}


def test_a_success_counts_when_only_its_record_is_left_and_an_unknown_id_is_refused(pool):
    job = pool.queue().enqueue("os.getpid", result_ttl=0).id
    assert pool.client.wait(shell(pool, after=job)) == 0
    assert not pool.redis.exists(f"rq:job:{job}")
    assert pool.client.wait(shell(pool, after=job)) == 0
    with pytest.raises(InputError, match="there is no job 'nobody'"):
        shell(pool, after_any="nobody")


def test_a_failure_with_a_retry_left_is_no_end(pool):
    first = shell(pool, "sleep 0.3; echo $ADMITQ_ATTEMPT >> tries; false", retries=1)
    second = shell(pool, "cat tries", after_any=first)
    assert b"".join(pool.client.output(second, follow=True)) == b"1\n2\n"


def test_a_waiting_array_is_cancelled_waits_again_after_a_retry_and_starts_by_index(pool):
    client, never = pool.client, shell(pool, **NOWHERE)
    array = shell(pool, array="8-11", after_any=never)
    assert client.find(array).awaits == [never]
    assert client.cancel(array)
    assert client.retry(array=array, state="cancelled").changed == 4
    assert client.find(array).counts == {"deferred": 4}
    client.cancel(never)
    assert client.wait(array) == 0
    order = [event["job"] for event in client.log(job=array, type="job_enqueued")]
    assert order == [f"{array}_{index}" for index in range(8, 12)]


def test_a_rejection_comes_at_once_and_stores_nothing(pool):
    never = shell(pool, **NOWHERE)
    before = set(pool.redis.keys("rq:job:*")), pool.redis.hlen(keys.ARRAYS)
    with pytest.raises(RejectedError, match="max_waiting of 500"):
        shell(pool, array="1-501")
    with pytest.raises(RejectedError, match="child queues"):
        shell(pool, queue="parent", after=never)
    assert (set(pool.redis.keys("rq:job:*")), pool.redis.hlen(keys.ARRAYS)) == before
    pool.client.cancel(never)


def test_following_an_array_tells_of_its_start_evictions_retries_and_failures(pool):
    script = "case $ADMITQ_INDEX$ADMITQ_ATTEMPT in 11) echo up; exec sleep 60;; 2?) exit 3;; esac"
    array, news = shell(pool, script, array="0-2", retries=1), []
    for piece in pool.client.follow(array):
        news.append(piece) if isinstance(piece, str) else pool.client.evict(f"{array}_1")
    told = "\n".join(news).replace(array, "A")
    assert told.count("starts on n1") == 1
    for text in ("A_1 is evicted", "A_2 has failed (exit 3), and is retried", "A_2 has failed (exit 3)."):
        assert text in told


def test_the_table_of_jobs_points_to_deferred_ones_and_retry_to_cancelled_ones(pool):
    never = shell(pool, **NOWHERE)
    array = shell(pool, array="0-2", after=never)
    wait_for(lambda: len(list(pool.client.jobs(state="deferred"))) == 3)
    assert "3 more wait for other jobs; add --state deferred" in pool.cli("jobs").stdout
    pool.client.cancel([array, never])
    assert f"`admitq retry --array {array} --state cancelled`" in pool.cli("retry", array).stdout
