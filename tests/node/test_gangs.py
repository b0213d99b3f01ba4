"""Gangs across two nodes."""

import signal

import pytest
from rq import Retry

from support.node_jobs import exists, flaky_member, gather, look, member, notes
from support.pool import result_of, wait_for


@pytest.fixture(scope="module")
def workers(module_pool):
    return module_pool.start(n1="cpu=2,gpu=2", n2="cpu=2,gpu=2")


@pytest.fixture
def shared(module_pool, workers):
    return module_pool


def pair(pool, *args, **kwargs):
    """A gang with one member on each node."""
    return pool.queue().options(members=2, resources={"cpu": 2}).enqueue(member, *args, **kwargs)


def started(folder):
    wait_for(lambda: len(notes(folder, "started")) == 2)
    return sorted(notes(folder, "started"), key=lambda note: note["rank"])


def ends(pool, job):
    return [event["reason"] for event in pool.events(job.id) if event["type"] == "job_evicted"]


def test_members_get_their_ranks_and_devices_and_meet_at_rank_zero(shared):
    job = shared.queue().options(members=4, resources={"gpu": 1}).enqueue(gather)
    seen = sorted(result_of(job).return_value, key=lambda one: one["gang"]["RANK"])
    assert [(one["gang"]["RANK"], one["gang"]["WORLD_SIZE"]) for one in seen] == [(n, "4") for n in "0123"]
    everywhere = {(node, n) for node in ("n1", "n2") for n in "01"}
    assert {(one["node"], one["gang"]["LOCAL_RANK"]) for one in seen} == everywhere
    assert {(one["node"], one["visible"]) for one in seen} == everywhere
    assert [one["nodes"] for one in seen] == [[one["node"] for one in seen]] * 4
    assert len(job.results()) == 1
    assert result_of(shared.queue().enqueue(look)).return_value["gang"] == {}


@pytest.mark.parametrize(
    ("culprit", "fault", "on_hangup", "text"),
    [
        (0, "raise", "sleep", "ValueError: bad batch"),
        (0, "crash", "raise", "killed by signal 9"),
        (1, "raise", "sleep", "ValueError: bad batch"),
        (1, "raise", "raise", "ValueError: bad batch"),
        (1, "raise", "return", "ValueError: bad batch"),
        (1, "crash", "sleep", "killed by signal 9"),
    ],
)
def test_one_members_failure_stops_all_and_is_the_jobs(shared, tmp_path, culprit, fault, on_hangup, text):
    job = pair(shared, tmp_path, culprit, fault, on_hangup)
    assert text in result_of(job).exc_string
    shared.wait_idle()
    wait_for(lambda: not any(exists(note["pid"]) for note in started(tmp_path)))
    assert (job.get_status(), ends(shared, job)) == ("failed", [])
    assert shared.events(job.id)[-1]["outcome"] == "failed"


def test_a_retry_runs_the_whole_gang_again_and_the_result_is_rank_zeros(shared, tmp_path):
    job = shared.queue().options(members=2).enqueue(flaky_member, tmp_path, retry=Retry(1))
    wait_for(lambda: job.get_status() == "finished")
    job.refresh()
    assert (job.return_value(), job.retries_left) == ("rank 0", 0)
    assert sorted(note["rank"] for note in notes(tmp_path, "started")) == [0, 0, 1, 1]


@pytest.mark.parametrize("culprit", [0, 1])
def test_one_members_requeue_is_the_gangs_though_the_other_fails_from_it(shared, tmp_path, culprit):
    job = pair(shared, tmp_path, culprit, "requeue", "raise")
    assert result_of(job).return_value == "rank 0, attempt 2"


@pytest.mark.parametrize("on_hangup", ["raise", "crash"])
def test_an_eviction_is_no_failure_when_one_node_hears_of_it_late(shared, workers, tmp_path, on_hangup):
    job = pair(shared, tmp_path, on_hangup=on_hangup)
    late = workers[started(tmp_path)[0]["node"]]
    late.send_signal(signal.SIGSTOP)
    try:
        shared.client.evict(job.id)
        wait_for(lambda: notes(tmp_path, "hung up"))
    finally:
        late.send_signal(signal.SIGCONT)
    assert result_of(job).return_value == "rank 0, attempt 2"
    assert ends(shared, job) == ["operator"]


def test_cancel_stops_every_member(shared, tmp_path):
    job = pair(shared, tmp_path, on_hangup="raise")
    members = started(tmp_path)
    shared.client.cancel(job.id)
    shared.wait_idle()
    wait_for(lambda: not any(exists(note["pid"]) for note in members))
    wait_for(lambda: job.get_status() == "canceled")
    assert job.latest_result() is None


@pytest.mark.parametrize(("lost_rank", "on_hangup"), [(1, "raise"), (1, "crash"), (0, "raise")])
def test_a_lost_node_counts_as_a_loss_though_the_survivor_fails_first(pool, tmp_path, lost_rank, on_hangup):
    workers = pool.start({"pool": {"node_timeout": 4}}, n1="cpu=2", n2="cpu=2")
    job = pair(pool, tmp_path, on_hangup=on_hangup)
    workers[started(tmp_path)[lost_rank]["node"]].kill()
    pool.worker("n3")
    assert result_of(job).return_value == "rank 0, attempt 2"
    assert (len(notes(tmp_path, "hung up")), ends(pool, job), len(job.results())) == (1, ["node_lost"], 1)
