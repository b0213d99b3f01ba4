"""Finding jobs and changing many at once, from the command line and from `Client`."""

import csv
import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import rq

from admitq import InputError, RejectedError
from admitq.local.children import admitq_command
from support import jobs, mended_jobs
from support.launch import only_line
from support.pool import LivePool, wait_for


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("many")) as live:
        live.start({"queues": {"held/other": {}}}, n1="cpu=2")
        live.client.pause("held")
        yield live


def listed(cli, *flags):
    return json.loads(cli("jobs", "--json", *flags).stdout)


def backlog(pool, name, count):
    queue = pool.queue(f"held/{name}")
    return [job.id for job in queue.enqueue_many([queue.prepare_data(jobs.pid) for _ in range(count)])]


def test_after_an_outage_one_cause_is_found_mended_and_retried(pool, cli, name, gate, monkeypatch):
    queue = pool.queue(name).options(tags={"night": name})
    down = [queue.enqueue(mended_jobs.needs, str(gate)).id for _ in range(3)]
    broken, fine = queue.enqueue(jobs.fail).id, queue.enqueue(jobs.pid, result_ttl=0).id
    waited = cli("wait", "--tag", f"night={name}", check=False)
    assert (waited.returncode, waited.stdout) == (1, "4 failed, 1 finished.\n")

    groups = json.loads(cli("failures", "-q", name, "--json").stdout)
    assert [(it["name"], it["cause"], it["count"]) for it in groups] == [
        ("support.mended_jobs.needs", "FileNotFoundError", 3),
        ("support.jobs.fail", "ValueError", 1),
    ]
    assert groups[0]["example"] in cli("failures", "-q", name).stdout
    assert "ValueError: boom" in cli("why", broken[:13]).stdout
    assert "cause=ValueError" in cli("log", "--job", broken[:13]).stdout

    gate.touch()
    monkeypatch.setenv("ADMITQ_ACTOR", "ops@desk")
    assert cli("retry", "-q", name, "--cause", "File*", "--yes").stdout == "Enqueued 3 jobs again.\n"
    assert cli("wait", *down, fine[:13]).stdout == "4 finished.\n"
    assert [job["id"] for job in listed(cli, "-q", name, "--state", "failed")] == [broken]
    assert {it["job"] for it in pool.client.log(type="job_retried", actor="ops", queue=name)} == set(down)
    assert pool.client.usage(by="tag:night").groups[name].failed == 4
    assert (
        json.loads(cli("usage", "--by", "Name", "--json").stdout)["groups"][groups[0]["name"]]["finished"]
        >= 3
    )


def test_a_change_by_selectors_counts_and_asks_first(pool, cli, name, monkeypatch):
    backlog(pool, name, 3)
    selectors = ("--queue", f"held/{name}")
    assert "3 jobs" in cli("cancel", *selectors, "--dry-run").stdout
    assert "3 jobs; off a terminal, add --yes" in only_line(cli("cancel", *selectors, check=False))

    def answer(text):
        terminal = io.StringIO(text)
        terminal.isatty = lambda: True
        monkeypatch.setattr(sys, "stdin", terminal)
        return cli("cancel", *selectors, check=False)

    for refusal in ("n\n", "\n", ""):
        assert answer(refusal).returncode == 1
    assert len(listed(cli, *selectors)) == 3
    done = answer("y\n")
    assert (done.stderr, done.stdout) == ("Cancel 3 jobs? [y/N] ", "Cancelled 3 jobs.\n")
    assert len(listed(cli, *selectors, "--state", "cancelled")) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((verb, "--yes"), "needs ids, or a selector") for verb in ("cancel", "evict", "retry")),
        (("update", "--pause", "--yes"), "needs ids, or a selector"),
        (("wait",), "needs ids, or a selector"),
        (("wait", "nobody"), "there is no job"),
        (("wait", "--tag", "mis=typed"), "no job matches"),
        (("cancel", "--name", "", "--yes"), "not empty"),
        (("cancel", "x", "--queue", "q"), "not both"),
        (("retry", "--state", "finished", "--yes"), "failed or cancelled"),
        (("jobs", "--json", "--csv"), "not both"),
        (("failures", "--state", "waiting"), "only failed jobs"),
        (("usage", "--by", "tag:"), "tag:KEY"),
    ],
)
def test_a_mistake_gets_one_line(cli, arguments, message):
    assert message in only_line(cli(*arguments, check=False))


def test_a_large_change_shows_progress_and_lists_have_every_row(pool, cli, name):
    ids, selectors = backlog(pool, name, 1001), ("--queue", f"held/{name}")
    assert "1,001 of 1,001" in cli("cancel", *selectors, "--yes").stderr
    assert pool.redis.hget(f"rq:job:{ids[-2]}", "status") == b"canceled"
    assert [job["id"] for job in listed(cli, *selectors, "--state", "cancelled")] == ids[::-1]
    assert len(cli("jobs", *selectors, "--state", "all", "--csv").stdout.splitlines()) == 1002
    assert len(listed(cli, *selectors, "--state", "all", "--limit", "7")) == 7


def test_a_refusal_stops_no_other_job_and_fails_the_command(pool, cli, name):
    first, second = backlog(pool, name, 2)
    done = cli("update", first[:13], "nobody", second, "--priority", "4", "--pause", check=False)
    assert (done.returncode, done.stdout) == (1, "Updated 2 jobs.\n")
    assert "nobody" in done.stderr
    assert [(job.priority, job.paused) for job in pool.client.jobs(queue=f"held/{name}")] == [(4, True)] * 2
    assert "waiting (paused)" in cli("jobs", "-q", f"held/{name}").stdout
    cli("update", first, "--priority", "0")
    assert "priority=0" in cli("log", "--job", first, "--type", "job_updated").stdout


def test_the_client_answers_one_id_with_a_flag_and_many_with_a_report(pool, name):
    client, (first, *rest), steps = pool.client, backlog(pool, name, 3), []
    assert client.cancel([first, "nobody"], dry_run=True).matched == 1
    assert client.cancel(first[:13]) is True
    assert (client.job(first), client.find(first[:13]).state) == (None, "cancelled")
    with pytest.raises(RejectedError):
        client.evict(rest[0])
    with pytest.raises(InputError):
        client.cancel()
    assert client.cancel([]).matched == 0
    report = client.cancel(queue=f"held/{name}", progress=lambda *step: steps.append(step))
    assert (report.matched, report.changed, report.refused, steps) == (2, 2, {}, [(2, 2)])
    assert client.wait(rest) == 1
    assert client.retry(first) is True
    assert client.update(first, to_queue="held/other") is True
    assert client.job(first).queue == "held/other"


def test_postponed_jobs_say_what_they_wait_for(pool, cli, name, gate):
    queue = pool.queue(name)
    done, held = queue.enqueue(jobs.pid), queue.enqueue(mended_jobs.halfway, str(gate))
    after = queue.enqueue(jobs.pid, depends_on=[done, held])
    later = queue.enqueue_in(timedelta(days=1), jobs.pid)
    wait_for(lambda: [job.awaits for job in pool.client.jobs(queue=name, state="deferred")] == [[held.id]])
    wait_for(lambda: (job := pool.client.job(held.id)) and job.progress == (1, 2))
    lines = {line.split()[0]: line for line in cli("jobs", "-q", name, "--state", "all").stdout.splitlines()}
    assert (held.id in lines[after.id], "1/2" in lines[held.id], "scheduled" in lines[later.id]) == (
        True,
    ) * 3
    cli("cancel", "-q", name, "--state", "scheduled", "--state", "deferred", "--yes")
    assert json.loads(cli("wait", after.id, later.id, "--json", check=False).stdout) == {
        after.id: "cancelled",
        later.id: "cancelled",
    }


def test_wait_says_once_which_ended_job_holds_it_up(pool, name, gate):
    queue = pool.queue(name)
    first = queue.enqueue(mended_jobs.needs, str(gate))
    last = queue.enqueue(jobs.pid, depends_on=queue.enqueue(jobs.pid, depends_on=first))
    waiting = pool.spawn(admitq_command("wait", last.id))
    wait_for(lambda: f"job {first.id} is failed" in pool.log_of(waiting), timeout=15)
    gate.touch()
    pool.client.retry(first.id)
    assert waiting.wait(30) == 0
    assert pool.log_of(waiting).count(f"admitq retry {first.id}") == 1


def test_users_text_stays_text(pool, cli, name):
    pool.queue(name).options(name="=SUM(A1)", tags={"k": "[red]x"}).enqueue(jobs.pid)
    cli("wait", "-q", name)
    (row,) = csv.DictReader(io.StringIO(cli("jobs", "-q", name, "--state", "all", "--csv").stdout))
    assert (row["name"], json.loads(row["tags"]), row["state"]) == ("'=SUM(A1)", {"k": "[red]x"}, "finished")
    assert "k=[red]x" in cli("jobs", "-q", name, "--state", "all").stdout


def test_a_narrow_terminal_gets_short_ids_and_fewer_columns(pool, cli, name, monkeypatch):
    job = pool.queue(name).options(tags={"long": "x" * 60}).enqueue(jobs.fail).id
    pool.client.wait([job])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("TERM", "xterm")
    *_, row, hint = cli("jobs", "-q", name, "--state", "failed").stdout.splitlines()
    assert row.split()[:6] == [job[:8], name, "failed", "n1", "support.jobs.fail", "ValueError"]
    assert hint.startswith("No room for Tags;")


@pytest.mark.parametrize("interval", [0, 1])
def test_wait_outlasts_retries(pool, name, gate, interval):
    job = pool.queue(name).enqueue(mended_jobs.mends_itself, str(gate), retry=rq.Retry(1, interval))
    assert pool.client.wait([job.id]) == 0
    assert pool.story(job.id).count("job_released") == 2


def test_wait_takes_no_record_for_the_end_while_rq_has_the_job_queued(pool, name):
    (job,) = backlog(pool, name, 1)
    pool.client.cancel(job)
    wait_for(lambda: not pool.redis.exists("admitq:chores"))
    pool.redis.hset(f"rq:job:{job}", "status", "queued")  # as between a failure and its retry's enqueue

    def reads():
        return pool.redis.info("commandstats")["cmdstat_hget"]["calls"]

    with ThreadPoolExecutor() as threads:
        waiting, before = threads.submit(pool.client.wait, [job]), reads()
        try:
            wait_for(lambda: waiting.done() or reads() > before + 20)
            assert not waiting.done()
        finally:
            pool.redis.hset(f"rq:job:{job}", "status", "finished")
        assert waiting.result() == 0
