"""Running a program as a user would, and finding every process that it leaves behind."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support.pool import TESTS, alive

ROOT = TESTS.parent


class Launcher:
    """Its processes carry a mark in their environment. Redis overwrites that, but runs in the folder."""

    def __init__(self, folder):
        self.folder = folder
        self.scratch = folder / "tmp"
        self.scratch.mkdir()
        self._mark = uuid.uuid4().hex
        unwanted = ("ADMITQ_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTEST_", "FORCE_COLOR")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)} | {
            "LAUNCH_MARK": self._mark,
            "TMPDIR": str(self.scratch),
            "HOME": str(folder),
            "XDG_DATA_HOME": str(folder / "data"),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self._started = 0

    def run(self, command, *, cwd=None, env=None, check=True):
        done = subprocess.run(
            command,
            cwd=cwd or self.folder,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def start(self, command, *, cwd=None, env=None):
        """The process has `printed()`, which gives its output so far."""
        self._started += 1
        log = self.folder / f"output-{self._started}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=cwd or self.folder,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                stdout=output,
                stderr=output,
            )
        process.printed = log.read_text
        return process

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                marked = process.environ().get("LAUNCH_MARK") == self._mark
                if (marked or Path(process.cwd()).is_relative_to(self.folder)) and alive(process.pid):
                    found.append(process)
        return [process for process in found if process.pid != os.getpid()]


@contextmanager
def launching(folder):
    launcher = Launcher(folder.resolve())
    try:
        yield launcher
    finally:
        for process in launcher.survivors():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        for log in sorted(folder.glob("output-*.log")):
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")


def only_line(done):
    """The message of a command that has failed as a user's mistake should."""
    assert done.returncode != 0
    (line,) = done.stderr.splitlines()
    return line
