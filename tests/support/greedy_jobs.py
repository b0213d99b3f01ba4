"""Jobs that use a known amount of CPU and memory."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

MB = 2**20
kept = []


def program(mb=0, cpu_s=0.0, sleep_s=0.0):
    code = (
        f"import time; held = b'x' * {mb * MB}\n"
        f"while time.process_time() < {cpu_s}: pass\n"
        f"time.sleep({sleep_s})"
    )
    return [sys.executable, "-S", "-c", code]


def use(mb=0, cpu_s=0.0, sleep_s=0.0, then="return"):
    held, until = b"x" * (mb * MB), time.process_time() + cpu_s
    while time.process_time() < until:
        pass
    time.sleep(sleep_s)
    if then == "keep":
        kept.append(held)
    elif then == "raise":
        raise ValueError("as asked")
    elif then == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()


def wait_for_child(**amounts):
    subprocess.run(program(**amounts), check=True)
    return os.getpid()


def leave_child(*, orphan, cpu_s=0.3):
    """It goes on burning after it has said that it has used its share."""
    *python, code = program(120, cpu_s)
    code = f"import os; {orphan} and os.fork() and os._exit(0)\n{code}\n"
    code += "print(os.getpid(), flush=True)\nwhile 1: pass"
    kept.append(child := subprocess.Popen([*python, code], stdout=subprocess.PIPE))
    return os.getpid(), int(child.stdout.readline())


def fork_and_share(mb, forks, each_mb=0, sleep_s=0.4, pids=None):
    held, children = b"x" * (mb * MB), []
    for _ in range(forks):
        if not (pid := os.fork()):
            use(each_mb, sleep_s=sleep_s)
            os._exit(0)
        children.append(pid)
        if pids:
            Path(pids).write_text(" ".join(map(str, children)))
    for pid in children:
        os.waitpid(pid, 0)
    return len(held)


def threads():
    return [os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")], os.getpid()


def until_there_is(path):
    while not Path(path).exists():
        time.sleep(0.02)


async def hold(mb, sleep_s):
    return use(mb, sleep_s=sleep_s)


def note_failure(job, connection, *_):
    connection.rpush("failures", job.id)
