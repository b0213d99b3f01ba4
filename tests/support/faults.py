"""What the fault tests share."""

from support.pool import wait_for

PLAIN_STORY = ["job_enqueued", "job_admitted", "job_started", "job_released"]
RERUN_STORY = [*PLAIN_STORY[:3], "job_evicted", *PLAIN_STORY[1:]]
PATIENT = {"pool": {"node_timeout": 60}}


def impatient(**settings):
    """Short, and yet long enough that a busy machine loses no healthy node."""
    return {"pool": {"node_timeout": 3, **settings}}


def events_of(pool, kind):
    return [event for event in pool.events() if event["type"] == kind]


def wait_log(pool, process, text):
    wait_for(lambda: text in pool.log_of(process), f"a log line with {text!r}")


def wait_started(pool, *jobs):
    wait_for(lambda: all("job_started" in pool.story(job.id) for job in jobs), "the jobs to start")


def assert_sound(pool):
    """The pool comes to rest, no process has given up, and the log agrees with the views."""
    pool.wait_idle()
    assert all((process.poll() or 0) <= 0 for process in pool.processes)
    assert pool.client.verify().findings == []
