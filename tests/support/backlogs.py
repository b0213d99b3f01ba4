"""A deep backlog, written to Redis as a scheduler would leave it but without running one."""

import time

from admitq.events import schema as e
from admitq.events import views
from admitq.events.codec import encode
from admitq.events.evolve import evolve
from admitq.events.state import State
from admitq.events.store import keys

_PIPELINE = 5000


def write_backlog(redis, depths):
    """`depths` has each queue's number of waiting jobs. Their ids are job-1 onward, in that order."""
    state, now, pipe = State(), int(time.time() * 1000), redis.pipeline(transaction=False)

    def write(*command):
        pipe.execute_command(*command)
        if len(pipe) >= _PIPELINE:
            pipe.execute()

    for seq, queue in enumerate((queue for queue, depth in depths.items() for _ in range(depth)), 1):
        event = e.JobEnqueued(
            seq=seq,
            at=now,
            job=f"job-{seq}",
            queue=queue,
            command=f"{seq:016x}",
            actor=f"user{seq % 7}@host",
            resources={"cpu": 1},
            members=1,
            priority=seq % 3,
            labels={},
            preemptible=True,
            at_front=False,
            **dict.fromkeys(("session", "max_wait_ms", "time_limit_ms", "holder")),
        )
        evolve(state, event)
        write("XADD", keys.LOG, f"{seq}-0", "event", encode(event))
        write("SADD", keys.index(seq // keys.INDEX_SPAN), event.job)
        write("RPUSH", f"rq:queue:{queue}", event.job)
    for table, field, value in views.all_rows(state):
        write("HSET", keys.view(table), field, value)
    write("HSET", keys.HEAD, "seq", state.seq, "token", "0" * 16, "cursor", "0-0")
    pipe.execute()
