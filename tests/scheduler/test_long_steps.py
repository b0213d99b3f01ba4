"""Steps that grow with the pool must neither cost the lease nor write more than has changed."""

import time

from admitq.events import commands as c
from admitq.events import views
from admitq.events.changes import Changes
from admitq.events.state import State
from admitq.events.store import keys, lease
from admitq.events.store.link import Link
from admitq.scheduler.core import Core
from admitq.scheduler.overtime import MOST_S, Overtime


def test_the_lease_is_kept_through_a_step_that_works_but_not_one_that_waits_or_never_ends(pool):
    link, term = Link(pool.redis), ["ours"]
    lease.acquire(link, "ours", "")
    overtime = Overtime(link, lambda: term[0])

    def renews(now_s, *, working=True):
        pool.redis.pexpire(keys.LEADER, 100_000)
        until = time.thread_time() + 0.03 * working
        while time.thread_time() < until:
            pass
        overtime.look(now_s)
        return pool.redis.pttl(keys.LEADER) <= lease.LEASE_MS

    assert [renews(0), renews(1), renews(2, working=False), renews(MOST_S)] == [False, True, False, False]
    overtime.steps += 1
    assert [renews(100), renews(101)] == [False, True]
    term[0] = "an earlier one"
    assert not renews(102)


def test_a_pause_or_a_config_writes_the_rows_of_only_the_queues_that_it_changes():
    class Watched(Core):
        def emit(self, event):
            self.changes.notice(event)
            super().emit(event)

    core, shown = Watched(State(), str), {}

    def written(command):
        core.changes = Changes(core.state)
        core.handle(command)
        core.changes.settle()
        shown.update(core.changes.written[views.QUEUES])
        assert shown == {
            name: row for table, name, row in views.all_rows(core.state) if table == views.QUEUES
        }
        return set(core.changes.written[views.QUEUES])

    for name in ("a/1", "a/2", "b/1", "b/2"):
        written(c.Enqueue(id=name, job=name, queue=name))
    assert written(c.Pause(id="1", queue="a/1", paused=True)) == {"a", "a/1"}
    assert written(c.Pause(id="2", queue="b", paused=True)) == {"b", "b/1", "b/2"}
    assert written(c.Apply(id="3", config={"queues": {"a/2": {"weight": 2}}})) == {"a", "a/2"}
    assert written(c.Apply(id="4", config={"queues": {"b/*": {"max": {"cpu": 1}}}})) == shown.keys() - {"a/1"}
