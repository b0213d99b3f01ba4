"""The records of ended jobs, written by real commits to a real Redis."""

import random

import pytest

from admitq.events import commands as c
from admitq.events.errors import UnavailableError
from admitq.events.options import Options
from admitq.events.store import inbox, keys
from admitq.events.store.commit import read_head
from admitq.events.store.comparison import upgrade_views
from admitq.events.store.link import Link
from admitq.events.store.records import count_records, newest_first, read_records
from support.leader import Leader


def test_a_record_says_what_the_job_was_and_why_it_failed(pool):
    leader = Leader(pool)
    leader.run(
        "j", "failed", "a/b", "tasks.train", "ValueError", actor="ana", options=Options(tags={"k": "v"})
    )
    leader.send(c.Enqueue, job="late", queue="q", options=Options(resources={"gpu": 1}, max_wait_ms=0))
    leader.send(c.Enqueue, job="odd", queue="a", name="tasks.odd")
    leader.commit()
    found = read_records(leader.link, ["j", "late", "odd", "never"])
    assert {job: (it.state, it.name, it.cause) for job, it in found.items()} == {
        "j": ("failed", "tasks.train", "ValueError"),
        "late": ("failed", None, "expired"),
        "odd": ("failed", "tasks.odd", "rejected"),
    }
    assert (found["j"].tags, found["j"].actor, found["j"].nodes) == ({"k": "v"}, "ana", ("n",))
    assert found["j"].ended_at == pool.events("j")[-1]["at"]
    pool.redis.delete("admitq:queues")
    assert pool.client.verify(repair=True).ok
    assert leader.ids("failed") == ["late", "odd", "j"]


def test_a_job_between_two_tries_has_no_record_until_it_is_cancelled(pool):
    leader = Leader(pool)
    leader.send(c.Enqueue, job="j", queue="q")
    leader.core.schedule()
    leader.send(c.Postpone, job="j", queue="q", due_at=2**42)
    leader.core.handle(c.Finish(job="j", token=leader.core.state.jobs["j"].run.token, outcome="failed"))
    leader.commit()
    assert (read_records(leader.link, ["j"]), pool.redis.hkeys("admitq:scheduled")) == ({}, [b"j"])
    assert pool.client.verify().ok
    inbox.send(leader.link, c.Cancel(id="cancel", job="j", actor="ops"))
    for _ in range(2):
        leader.commit()
    assert (pool.events("j")[-1]["actor"], leader.ids("cancelled")) == ("ops", ["j"])
    assert not pool.redis.exists("admitq:scheduled")


@pytest.mark.parametrize("seed", range(3))
def test_exactly_the_newest_of_each_outcome_are_kept_and_found(pool, seed):
    chance, leader = random.Random(seed), Leader(pool, keep_jobs=150)
    kept = {"finished": {}, "failed": {}, "cancelled": {}}
    for _ in range(30):
        for _ in range(chance.choice([1, 5, 80])):
            job, outcome = (
                f"j{chance.randrange(700)}",
                chance.choice(["finished"] * 4 + ["failed", "cancelled"]),
            )
            queue, name = chance.choice(["a/x", "a/y", "ab"]), chance.choice(["m.f", "m.g", "n.f", None])
            leader.run(job, outcome, queue, name)
            for jobs in kept.values():
                jobs.pop(job, None)
            kept[outcome][job] = (queue, name or "")
        leader.commit()
        kept = {outcome: dict(list(jobs.items())[-150:]) for outcome, jobs in kept.items()}
    assert count_records(leader.link) == {outcome: len(jobs) for outcome, jobs in kept.items()}
    assert pool.redis.hlen(keys.RECORDS) == sum(map(len, kept.values()))
    for outcome, jobs in kept.items():
        newest = list(reversed(jobs))
        assert leader.ids(outcome) == newest
        assert leader.ids(outcome, queue="a") == [job for job in newest if jobs[job][0] != "ab"]
        assert leader.ids(outcome, name="*.f") == [job for job in newest if jobs[job][1].endswith("f")]
        assert leader.ids(outcome, queue="a/x", name="m.g") == [
            j for j in newest if jobs[j] == ("a/x", "m.g")
        ]
    leader.send(c.Apply, config={"pool": {"keep_jobs": 2}})
    leader.commit()
    assert set(count_records(leader.link).values()) == {2}


def test_the_index_spans_eras_and_goes_with_its_records(pool):
    leader = Leader(pool)
    for era in range(3):
        leader.run(f"j{era}", name="rare")
        leader.commit()
        pool.redis.hset(keys.RECORD_COUNTS, f"{keys.records('finished')}:ever", 16_384 * (era + 1))
    assert leader.ids("finished", name="rare") == ["j2", "j1", "j0"]
    leader.send(c.Apply, config={"pool": {"keep_jobs": 20}})
    for number in range(21):
        leader.run(f"later{number}", name="common")
    leader.commit()
    assert leader.ids("finished", name="rare") == []
    assert sorted(pool.redis.keys("admitq:records:finished:*")) == [
        b"admitq:records:finished:768",
        b"admitq:records:finished:index:3",
    ]


def test_a_job_that_runs_again_and_again_leaves_nothing_behind(pool):
    leader = Leader(pool)
    for outcome in ["failed"] * 70 + ["finished"]:
        leader.run("j", outcome, name="m.f")
        leader.commit()
    assert count_records(leader.link) == {"finished": 1, "failed": 0, "cancelled": 0}
    assert (pool.redis.keys("admitq:records:failed*"), leader.ids("finished", name="m.f")) == ([], ["j"])


def test_a_job_that_ends_again_while_a_list_is_read_is_not_shown_out_of_order(pool):
    leader = Leader(pool)
    for job in "abc":
        leader.run(job, "failed")
    leader.commit()

    class Meanwhile(Link):
        def call(self, *words):
            if words[0] == "HMGET":
                leader.run("a", "failed")
                leader.run("c", "finished")
                leader.commit()
            return super().call(*words)

    assert [job for job, _ in newest_first(Meanwhile(pool.redis), "failed")] == ["b"]
    assert leader.ids("failed") == ["a", "b"]


def test_pages_go_on_below_any_seq(pool):
    leader = Leader(pool)
    for number in range(300):
        leader.run(f"j{number}", name=f"m.f{number % 2}")
        if number % 37 == 0:
            leader.commit()
    leader.commit()
    seqs = {job: it.seq for job, it in newest_first(leader.link, "finished")}
    for number in (0, 1, 74, 75, 76, 299):
        older = [f"j{it}" for it in reversed(range(number))]
        assert leader.ids("finished", before=seqs[f"j{number}"]) == older
        assert leader.ids("finished", name="m.f1", before=seqs[f"j{number}"]) == older[number % 2 :: 2]


def test_a_job_that_an_older_leader_took_in_again_loses_its_record(pool):
    leader = Leader(pool)
    leader.run("j", "failed")
    leader.commit()
    leader.send(c.Enqueue, job="j", queue="q")
    leader.core.changes.renewed.clear()  # it knows of no records
    leader.commit()
    assert leader.ids("failed") == ["j"]
    term = pool.redis.get(keys.LEADER).decode()
    upgrade_views(leader.link, term, leader.core.state, read_head(leader.link))
    assert leader.ids("failed") == []


@pytest.mark.parametrize("key", [keys.RECORDS, keys.RECORD_COUNTS, keys.records("finished")])
def test_nothing_is_committed_while_a_key_of_the_records_holds_something_else(pool, key):
    leader = Leader(pool)
    leader.send(c.Enqueue, job="j", queue="q")
    leader.commit()
    pool.redis.set(key, "text")
    before = read_head(leader.link)
    leader.core.handle(c.Finish(job="j", token=leader.core.state.jobs["j"].run.token, outcome="finished"))
    with pytest.raises(UnavailableError, match=f"{key} holds something else"):
        leader.projector.term.step(block=False)
    assert (read_head(leader.link), pool.redis.xlen(keys.LOG)) == (before, before.seq)


def test_a_bucket_fills_though_few_records_are_kept(pool):
    """Or its era, and so the index of names that have long gone, would never end."""
    leader = Leader(pool, keep_jobs=5)
    for number in range(140):
        leader.run(f"j{number}")
        if number % 4 == 3:
            leader.commit()
    assert pool.redis.zrange(keys.records("finished"), 0, -1) == [b"2"]


def test_a_batch_of_jobs_that_are_rejected_for_their_deep_queues_is_recorded(pool):
    leader = Leader(pool)
    for number in range(64):
        leader.send(c.Enqueue, job=f"j{number}", queue=str(number) + "/a" * 98)
    leader.commit()
    assert (len(leader.ids("failed")), leader.ids("failed", queue="7/a")) == (64, ["j7"])


@pytest.mark.parametrize("part", ["0", "index:0"])
def test_a_damaged_bucket_or_index_is_reported_and_does_not_stop_the_log(pool, part, caplog):
    leader = Leader(pool)
    pool.redis.set(f"{keys.records('failed')}:{part}", "text")
    for job in "ab":
        leader.run(job, "failed")
        leader.commit()
    assert read_head(leader.link).seq == pool.redis.xlen(keys.LOG) == leader.core.state.seq
    assert caplog.text.count("delete the keys admitq:records*") == 1
