"""Jobs whose terminal's client has gone."""

from admitq.events.store import keys
from admitq.events.store.line import Line
from admitq.events.store.link import Link
from admitq.workers.upkeep.terminals import MISSES, Terminals
from support.pool import wait_for


def test_a_job_is_cancelled_once_nobody_has_listened_for_many_rounds_in_a_row(pool):
    link = Link(pool.redis)
    duty, back = Terminals(link), Line(link, "back", "client")
    pool.redis.sadd(keys.TERMINALS, "gone", "back")

    def cancels_after(rounds):
        for _ in range(rounds):
            list(duty.cancel_abandoned())
        return [fields[b"command"] for _, fields in pool.redis.xrange(keys.INBOX)]

    assert not cancels_after(MISSES - 1)
    back.listen()
    (cancel,) = cancels_after(1)
    assert b'"job":"gone"' in cancel
    back.close()
    wait_for(lambda: not pool.redis.pubsub_channels())
    assert cancels_after(MISSES - 1) == [cancel]
    assert pool.redis.smembers(keys.TERMINALS) == {b"back"}


def test_an_abandoned_job_that_is_deferred_is_cancelled_in_rq_too(pool):
    """Else the upkeep would find it deferred, and bring it back."""
    queue = pool.queue()
    job = queue.enqueue("os.getpid", depends_on=queue.enqueue("os.getpid"))
    pool.redis.sadd(keys.TERMINALS, job.id)
    duty = Terminals(Link(pool.redis))
    for _ in range(MISSES):
        list(duty.cancel_abandoned())
    assert job.get_status() == "canceled"
