"""`run --pty`, on a real pseudo-terminal."""

import hashlib
import random
import signal
import subprocess
import sys

import pytest

from admitq.events.store import keys
from admitq.local.children import admitq_command
from support.pool import PATIENCE_S, alive, wait_for
from support.terminals import Terminal

BASH = ("--", "bash", "--norc", "+o", "history")


@pytest.fixture(scope="module")
def shared(module_pool):
    module_pool.start({"queues": {"default": {"stop_grace": "10m"}}}, n1="cpu=4")
    return module_pool


@pytest.fixture
def run(shared, name):
    opened = []

    def start(*arguments):
        command = admitq_command("run", "--pty", "--name", name, *arguments)
        opened.append(Terminal(command, shared.env | {"TERM": "vt220"}))
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.close()


def job_of(terminal):
    return terminal.expect(r"job (\S+) ")[1].decode()


def start_tree(terminal):
    terminal.type("(setsid sleep 600 & echo tree $$ $!)\n")
    return [int(pid) for pid in terminal.expect(r"tree (\d+) (\d+)\s").groups()]


def test_a_shell_has_a_size_job_control_and_an_exit_code_and_leaves_no_trace(shared, run):
    shell = run(*BASH)
    job = job_of(shell)
    shell.type("echo $TERM $(stty size </dev/tty) # hunter2\n")
    shell.expect("vt220 30 100")
    assert not shared.client.job(job).preemptible
    waiter = "sh -c 'trap \"stty size\" WINCH; echo re$((1))dy; while :; do sleep 0.05; done'"
    shell.type(f"{waiter}\n")
    shell.expect("re1dy")
    shell.resize(50, 132)
    shell.expect("50 132")
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.type("kill -9 %1; sh -c 'echo re$((2))dy; exec sleep 600'\n")
    shell.expect("re2dy")
    shell.type("\x03")
    shell.expect(r"\^C")
    shell.type("exit $?\n")
    assert (shell.wait(), shell.is_as_it_was) == (130, True)
    assert shared.client.find(job).state == "failed"
    assert not shared.redis.exists(keys.TERMINALS, keys.output(job))
    assert "hunter2" not in str(shared.events())


def test_every_byte_of_a_large_paste_comes_back_while_connections_break(shared, run):
    data = random.Random(1).randbytes(2_000_000)
    echo = run("--", "sh", "-c", f"stty raw -echo; printf ready; head -c {len(data)}")
    start = echo.expect("ready").end()
    echo.type(data[:1_000_000])
    shared.redis.client_kill_filter(_type="pubsub")
    echo.type(data[1_000_000:])
    assert echo.wait() == 0
    wait_for(lambda: len(echo.screen) >= start + len(data))
    assert hashlib.sha256(echo.screen[start:]).digest() == hashlib.sha256(data).digest()


def test_ctrl_c_cancels_a_job_that_waits(shared, run):
    shell = run("--label", "no=where", *BASH)
    job = job_of(shell)
    shell.type("\x03")
    assert shell.wait() == 130
    wait_for(lambda: shared.client.find(job).state == "cancelled")


@pytest.mark.parametrize("cause", ["hang-up", "cancel", "evict", "time limit"])
def test_the_whole_tree_ends_without_its_grace_and_no_second_shell_starts(shared, run, cause):
    shell = run(*BASH)
    job, tree = job_of(shell), start_tree(shell)
    end, code = {
        "hang-up": (lambda: shell.process.send_signal(signal.SIGHUP), 129),
        "cancel": (lambda: shared.client.cancel(job), 1),
        "evict": (lambda: shared.client.evict(job), 1),
        "time limit": (lambda: shared.client.update(job, time_limit=1), 124),
    }[cause]
    end()
    assert (shell.wait(), shell.is_as_it_was) == (code, True)
    shell.expect("evicted" if cause == "evict" else "admitq: job")
    wait_for(lambda: not any(map(alive, tree)) and shared.client.job(job) is None)


def test_input_that_is_no_terminal_is_typed_and_then_ended(shared):
    command = admitq_command("run", "--pty", "--", sys.executable, "-q")
    script = b"import os; print(os.isatty(0), 6 * 7)"
    done = subprocess.run(command, env=shared.env, input=script, capture_output=True, timeout=PATIENCE_S)
    assert (done.returncode, b"True 42" in done.stdout) == (0, True)


@pytest.mark.parametrize("flag", ["--detach", "--retries=1", "--members=2"])
def test_what_needs_no_terminal_or_several_is_refused(cli, pool, flag):
    done = cli("run", "--pty", flag, "--", "bash", check=False)
    assert (done.returncode, f"cannot go with {flag.partition('=')[0]}" in done.stderr) == (1, True)
    assert not pool.redis.keys()


def test_ctrl_c_cancels_a_shell_that_waits_for_another_job(shared, run):
    never = shared.client.submit(["true"], resources={"tpu": 1})
    shell = run("--after", never, *BASH)
    job = job_of(shell)
    shell.type("\x03")
    assert shell.wait() == 130
    assert shared.redis.hget(f"rq:job:{job}", "status") == b"canceled"
    shared.client.cancel(never)
