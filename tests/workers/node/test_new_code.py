"""SIGHUP: jobs that start afterwards run the code that is on disk."""

import os
import pty
import signal
import sys
from pathlib import Path

import psutil
import pytest

from admitq.local.children import admitq_command
from support.pool import LivePool, alive, result_of, wait_for, wait_status

APP = """
import asyncio, contextlib, os, time
from pathlib import Path
import admitq

VERSION, hooked = "{version}", []
with open("{folder}/imports", "a") as file:
    file.write(VERSION)
while Path("{folder}/slow").exists():
    time.sleep(0.01)

@admitq.around_job
@contextlib.contextmanager
def hook(job):
    hooked.append(job.id)
    yield

def version():
    return VERSION, hooked.count(os.environ["RQ_JOB_ID"]), os.getpid()

def hold(gate):
    Path(gate + ".reached").touch()
    while not Path(gate).exists():
        time.sleep(0.01)
    return version()

async def share(gate):
    Path(gate + ".reached").touch()
    while not Path(gate).exists():
        await asyncio.sleep(0.01)
    return VERSION, os.getpid()

{kind}def changing(gate):
    {wait}(gate)
    return os.getpid()

def die():
    os.kill(os.getppid(), 9)
    time.sleep(60)
"""


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("pool")) as pool:
        pool.scheduler()
        yield pool


class Site:
    def __init__(self, pool, folder):
        self.pool, self.folder, self.name = pool, folder, folder.name
        self.queue = pool.queue(self.name)
        self.deploy("1")

    def deploy(self, version, into=".", is_async=False):
        """Each version has the same size and time, so Python's own check of a .pyc sees no change."""
        kind, wait = ("async ", "await share") if is_async else ("", "hold")
        (path := self.folder / into / "app.py").parent.mkdir(exist_ok=True)
        path.write_text(APP.format(version=version, folder=self.folder, kind=kind, wait=wait))
        os.utime(path, (1e9, 1e9))

    def worker(self, *flags, path="."):
        flags = (self.name, "--path", str(self.folder / path), "--preload", "app", *flags)
        return self.pool.worker(self.name, "cpu=8", *flags)

    def held(self, function, gate):
        job = self.queue.enqueue(f"app.{function}", str(self.folder / gate))
        wait_for((self.folder / f"{gate}.reached").exists)
        return job

    def run(self):
        return value_of(self.queue.enqueue("app.version"))

    def wait_imports(self, versions):
        wait_for(lambda: (self.folder / "imports").read_text() == versions, f"imports of {versions}")

    def events(self):
        return [e["type"] for e in self.pool.events() if e.get("node") == self.name and "job" not in e]


def value_of(job):
    result = result_of(job)
    assert result.exc_string is None
    return result.return_value


@pytest.fixture
def site(pool, tmp_path):
    return Site(pool, tmp_path)


def test_waiting_jobs_get_the_new_code_and_running_ones_finish_on_the_old(site):
    worker = site.worker("--processes", "1")
    running = site.held("hold", "gate")
    waiting = site.queue.enqueue("app.version")
    wait_for(lambda: "job_admitted" in site.pool.story(waiting.id))

    site.deploy("2")
    (site.folder / "slow").touch()
    for process in psutil.Process(worker.pid).children(recursive=True):  # as `pkill -HUP` does
        process.send_signal(signal.SIGHUP)
    os.killpg(worker.pid, signal.SIGHUP)
    site.wait_imports("12")
    (site.folder / "gate").touch()
    version, _, old_process = value_of(running)  # so the agent is not held up by the import
    assert version == "1"
    wait_for(lambda: not alive(old_process))

    site.deploy("3")
    worker.send_signal(signal.SIGHUP)
    site.wait_imports("123")
    (site.folder / "slow").unlink()
    assert value_of(waiting)[:2] == ("3", 1)
    assert "signal 9" in result_of(site.queue.enqueue("app.die")).exc_string
    assert site.run()[:2] == ("3", 1)
    site.wait_imports("123")  # once, however many processes
    assert site.events() == ["node_joined"]

    family = psutil.Process(worker.pid).children(recursive=True)
    worker.terminate()
    assert worker.wait(30) == 0
    assert not any(alive(process.pid) for process in family)


def test_code_that_cannot_be_imported_closes_the_node_until_a_link_leads_to_better(site):
    def switch(release):
        (site.folder / "next").symlink_to(release)
        (site.folder / "next").replace(site.folder / "current")

    site.deploy("1", "first")
    site.deploy('" + typo + "', "broken")
    site.deploy("2", "mended")
    switch("first")
    worker = site.worker(path="current")
    switch("broken")
    worker.send_signal(signal.SIGHUP)
    job = site.queue.enqueue("app.version")
    wait_for(lambda: site.pool.client.nodes()[site.name].healthy is False)
    assert "NameError: name 'typo'" in site.pool.log_of(worker)
    wait_status(job, "queued")

    switch("mended")
    assert value_of(job)[0] == "2"

    (template,) = [p for p in psutil.Process(worker.pid).children() if "-c" in p.cmdline()]
    template.kill()
    site.wait_imports("122")
    assert site.run()[0] == "2"


def test_a_shared_process_keeps_its_jobs_and_gets_no_more(site):
    worker = site.worker("--coroutines", "4", "--processes", "1")
    assert value_of(site.queue.enqueue("app.changing", str(site.folder)))
    old = site.held("share", "a")
    site.deploy("2", is_async=True)
    worker.send_signal(signal.SIGHUP)
    new = site.held("share", "b")
    changed = site.held("changing", "c")  # as a plain function it would wait for a process
    for gate in "abc":
        (site.folder / gate).touch()
    (old_version, old_process), (new_version, new_process) = value_of(old), value_of(new)
    assert (old_version, new_version) == ("1", "2")
    assert old_process != new_process == value_of(changed)


def test_rq_s_command_gets_new_code_for_the_modules_that_it_has_imported(site):
    pid_file = site.folder / "pid"
    flags = ["--url", site.pool.url, "--path", str(site.folder), "--config", "app", "--pid", str(pid_file)]
    rq = str(Path(sys.executable).with_name("rq"))
    worker = site.pool.spawn([rq, "worker", "-w", "admitq.Worker", *flags, site.name])
    assert site.run()[0] == "1"
    site.deploy("2")
    worker.send_signal(signal.SIGHUP)
    assert site.run()[:2] == ("2", 1)
    assert pid_file.read_text() == str(worker.pid)


def test_a_script_is_not_run_again_and_is_told_what_stays_old(site):
    (site.folder / "early.py").touch()
    script = (
        f"import sys; sys.path.append({str(site.folder)!r}); import admitq, early, redis; "
        f"admitq.Worker([{site.name!r}], connection=redis.from_url({site.pool.url!r})).work()"
    )
    worker = site.pool.spawn([sys.executable, "-c", script])
    assert site.run()[0] == "1"
    site.deploy("2")
    (site.folder / "early.py").touch()
    worker.send_signal(signal.SIGHUP)
    assert site.run()[0] == "2"
    assert "imported early before" in site.pool.log_of(worker)


def test_a_closed_terminal_drains_its_worker(site):
    ours, theirs = pty.openpty()
    attach = "import os, sys; _, tty, *run = sys.argv; os.login_tty(os.open(tty, 2)); os.execv(run[0], run)"
    command = admitq_command("worker", site.name, "--name", site.name, "--path", str(site.folder))
    worker = site.pool.spawn([sys.executable, "-c", attach, os.ttyname(theirs), *command])
    running = site.held("hold", "gate")
    os.close(theirs)
    os.close(ours)
    wait_for(lambda: "node_draining" in site.events())
    (site.folder / "gate").touch()
    assert value_of(running)[0] == "1"
    wait_for(lambda: worker.poll() is not None)
