"""`--health-check`, with real workers and real programs."""

import signal

import pytest

from admitq.events.errors import InputError
from admitq.workers.node.health import HealthCheck
from support.pool import LivePool, alive, result_of, wait_for, wait_status


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("pool")) as pool:
        pool.scheduler()
        yield pool


class Checked:
    """A node whose check is a shell script that the test rewrites."""

    def __init__(self, pool, folder):
        self.pool, self.folder, self.name = pool, folder, folder.name
        self.queue = pool.queue(self.name)

    def write(self, script):
        (self.folder / "next").write_text(f"cd {self.folder}; echo >> runs\n{script}\n")
        (self.folder / "next").replace(self.folder / "the check")

    def start(self, every, *flags):
        check = ("--health-check", f"sh '{self.folder}/the check'", "--health-every", every)
        return self.pool.worker(self.name, "cpu=4", self.name, *check, *flags)

    def reports(self):
        events = [e for e in self.pool.events() if e["type"] == "node_health" and e["node"] == self.name]
        return [(event["healthy"], event["line"]) for event in events]

    def wait_report(self, healthy, line):
        wait_for(lambda: any(h == healthy and line in text for h, text in self.reports()[-1:]), line)

    def wait_runs(self, count):
        runs = self.folder / "runs"
        target = runs.stat().st_size + count
        wait_for(lambda: runs.stat().st_size >= target)

    def wait_pid(self):
        return int(wait_for(lambda: (path := self.folder / "pid").exists() and path.read_text()))


@pytest.fixture
def node(pool, tmp_path):
    return Checked(pool, tmp_path)


def test_a_failing_check_closes_the_node_and_spares_its_running_jobs(node):
    node.write("echo fine at $(date +%s) $$")
    worker = node.start("500ms", "--processes", "1")
    gate = node.folder / "gate"
    running = node.queue.enqueue("os.system", f"until [ -e {gate} ]; do sleep 0.02; done")
    wait_status(running, "started")
    waiting = node.queue.enqueue("os.getpid")
    wait_for(lambda: "job_admitted" in node.pool.story(waiting.id))
    before = node.reports()
    node.wait_runs(2)
    assert node.reports() == before

    node.write(r"head -c 3000000 /dev/zero; printf '\ndisk \377\033[2J full\n\n' >&2; exit 3")
    node.wait_report(False, "disk \ufffd\\x1b[2J full")
    wait_for(lambda: "job_evicted" in node.pool.story(waiting.id))
    gate.touch()
    assert result_of(running).return_value == 0
    assert "full" in node.pool.cli("nodes").stdout

    node.write("setsid sleep 600 & echo $! > pid; yes mounting")
    child = node.wait_pid()
    node.wait_report(False, "timed out")
    wait_for(lambda: not alive(child))
    assert waiting.get_status() == "queued"

    node.write("sleep 600 &")  # which keeps the check's output open
    wait_status(waiting, "finished")
    worker.terminate()
    assert worker.wait(30) == 0


def test_a_burst_waits_for_its_first_check(node):
    job = node.queue.enqueue("os.getpid")
    node.write("until [ -e gate ]; do sleep 0.02; done")
    worker = node.start("60s", "--burst")
    node.wait_report(False, "first health check")
    assert "job_admitted" not in node.pool.story(job.id)
    (node.folder / "gate").touch()
    assert worker.wait(30) == 0
    assert job.get_status() == "finished"


def test_a_check_dies_with_its_worker(node):
    node.write("echo $$ > pid; sleep 600")
    worker = node.start("60s")
    check = node.wait_pid()
    worker.kill()
    wait_for(lambda: not alive(check))


def test_a_lost_node_joins_again_closed_if_its_check_cannot_start(tmp_path):
    with LivePool(tmp_path) as pool:
        pool.scheduler({"pool": {"node_timeout": "1s"}, "queues": {"default": {}}})
        worker = pool.worker("n1", "cpu=1", "--health-check", str(tmp_path / "missing"))
        job = pool.queue().enqueue("os.getpid")
        wait_for(lambda: "cannot start: No such file" in str(pool.events()))
        worker.send_signal(signal.SIGSTOP)
        wait_for(lambda: "n1" not in pool.client.nodes())
        worker.send_signal(signal.SIGCONT)
        assert wait_for(lambda: pool.client.nodes().get("n1")).healthy is False
        assert "job_admitted" not in pool.story(job.id)


@pytest.mark.parametrize(
    ("program", "every"), [("", None), ("sh 'open", None), ("true", "0"), ("true", "soon"), (None, "5s")]
)
def test_flags_that_cannot_work_are_refused(program, every):
    with pytest.raises(InputError, match="--health-"):
        HealthCheck.parse(program, every)
