"""Gangs across two nodes."""

import signal

import pytest
from rq import Retry

from admitq.events.views import GrantRow
from admitq.workers.process import gang
from support.node_jobs import exists, flaky_member, gather, look, member, notes
from support.pool import result_of, wait_for, wait_status
from support.training_jobs import variables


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


def described(pool, folder, **options):
    wait_status(pool.queue().options(**options).enqueue(variables, folder), "finished")
    return sorted(notes(folder, "variables"), key=lambda note: note["rank"])


def test_an_uneven_gangs_variables_agree_with_its_nodes(shared, tmp_path):
    members = described(shared, tmp_path, members=3)
    nodes = [one["node"] for one in members]
    for rank, (node, env) in enumerate((one["node"], one["env"]) for one in members):
        assert (int(env["LOCAL_RANK"]), int(env["LOCAL_WORLD_SIZE"])) == (
            nodes[:rank].count(node),
            nodes.count(node),
        )
        assert env["NODE_RANK"] == env["GROUP_RANK"] == ("0" if node == nodes[0] else "1")
        assert "PET_NNODES" not in env
    (run_id,) = {one["env"]["TORCHELASTIC_RUN_ID"] for one in members}
    assert members[0]["token"] not in run_id


def test_nodes_are_numbered_by_their_first_member():
    row = GrantRow("job", "q", "token", 2, 1, 4, 1, 0, 7, (), False, None, "a", 0, "continue", None)
    env = gang._variables(row, ["z", "b", "z", "c"], "a", 1)
    assert [env[name] for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")] == ["1", "2", "0"]


@pytest.mark.parametrize("size", [1, 3])
def test_torchrun_describes_each_member_as_a_node_and_leaves_nothing_behind(shared, tmp_path, size):
    members = described(shared, tmp_path, members=size, torchrun=True)
    lead = members[0]["env"]
    for rank, one in enumerate(members):
        assert one["env"] == {
            **dict.fromkeys(["RANK", "NODE_RANK", "GROUP_RANK", "PET_NODE_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "PET_NNODES"], str(size)),
            **dict.fromkeys(["MASTER_ADDR", "PET_MASTER_ADDR"], "127.0.0.1"),
            **dict.fromkeys(["MASTER_PORT", "PET_MASTER_PORT"], lead["MASTER_PORT"]),
            **dict.fromkeys(["TORCHELASTIC_RUN_ID", "PET_RDZV_ID"], lead["TORCHELASTIC_RUN_ID"]),
            "LOCAL_RANK": "0",
            **dict.fromkeys(["LOCAL_WORLD_SIZE", "PET_NPROC_PER_NODE"], "1"),
        }
    (tmp_path / "next").mkdir()
    wait_for(lambda: not any(exists(one["pid"]) for one in members))
    assert described(shared, tmp_path / "next")[0]["env"] == {}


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
    pool.scheduler({"pool": {"node_timeout": 4}})  # first, or the workers begin with the default
    workers = {name: pool.worker(name) for name in ("n1", "n2")}
    job = pair(pool, tmp_path, on_hangup=on_hangup)
    workers[started(tmp_path)[lost_rank]["node"]].kill()
    pool.worker("n3")
    assert result_of(job).return_value == "rank 0, attempt 2"
    assert (len(notes(tmp_path, "hung up")), ends(pool, job), len(job.results())) == (1, ["node_lost"], 1)
