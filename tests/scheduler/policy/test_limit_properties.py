"""What holds for named limits in every pool. ADMITQ_SEEDS=0:5000 runs more seeds."""

import os
from collections import defaultdict

import pytest

from admitq.events import schema as e
from admitq.events import views
from admitq.events.accounts import limit_for
from admitq.events.changes import Changes
from admitq.events.evolve import evolve
from admitq.events.state import State
from admitq.scheduler.policy.budget import Bounds
from support.naive import costs_of, is_held
from support.random_pools import LimitedLabPool, LimitedPool, new_core

seeds = pytest.mark.parametrize("seed", range(*map(int, os.environ.get("ADMITQ_SEEDS", "0:40").split(":"))))
TINY = Bounds(events_per_pass=2, blocked_per_leaf=2, candidates_per_pass=2)


def played(seed, bounds=None):
    pool = (LimitedPool, LimitedLabPool)[seed % 3 == 0](seed, [new_core(bounds=bounds)])
    for _ in pool.steps():
        pass
    return pool


@seeds
def test_no_start_overruns_a_limit(seed):
    state, starts = State(), defaultdict(list)
    for event in played(seed, TINY if seed % 2 else None).log:
        if isinstance(event, e.JobAdmitted):
            for key, cost in costs_of(state, state.jobs[event.job]).items():
                assert not is_held(state, state.jobs[event.job], key)
                if (limit := limit_for(state.config.limits, key)).rate:
                    starts[key].append((event.at, cost))
                    spent = sum(cost for at, cost in starts[key] if at > event.at - limit.window_ms)
                    assert spent <= limit.rate * 1000
        elif isinstance(event, e.ConfigApplied) or (isinstance(event, e.LimitCharged) and event.cost < 0):
            starts.clear()
        evolve(state, event)


@seeds
def test_the_rows_that_each_batch_writes_add_up_to_those_of_the_state(seed):
    state, rows, log = State(), {}, played(seed).log
    for start in range(0, len(log), size := 1 + seed % 7):
        changes = Changes(state)
        for event in log[start : start + size]:
            changes.notice(event)
            evolve(state, event)
        changes.settle()
        for table in (views.LIMITS, views.QUEUES):
            for field in changes.deleted[table]:
                rows.pop((table, field), None)
            rows |= {(table, field): row for field, row in changes.written[table].items()}
        assert rows == {
            row[:2]: row[2] for row in views.all_rows(state) if row[0] in (views.LIMITS, views.QUEUES)
        }


@seeds
def test_a_job_with_the_reason_limit_lacks_the_key_named_or_is_behind_one_that_does(seed):
    pool = (LimitedPool, LimitedLabPool)[seed % 3 == 0](seed, [new_core(bounds=Bounds())])
    state = pool.state
    for step, _ in enumerate(pool.steps(40)):
        for job in list(state.jobs.values()) if step % 4 == 3 else ():
            answer = pool.cores[0].explain(job)
            assert answer.message.endswith(".")
            assert "None" not in answer.message
            if answer.reason == "limit":
                [key] = [key for key in costs_of(state, job) if f"imit {key}" in answer.message]
                assert is_held(state, state.jobs[answer.by] if answer.by else job, key)
