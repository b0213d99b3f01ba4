"""`status --watch`, JSON logs and shell completion."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from admitq.local.children import admitq_command
from support.dashboards import start_dashboard, waiting
from support.pool import wait_for


def test_watch_redraws_a_terminal_and_gives_its_cursor_back(live):
    screen, terminal = pty.openpty()
    env = live.env | {"TERM": "xterm", "COLUMNS": "200", "LINES": "200"}
    process = subprocess.Popen(admitq_command("status", "--watch"), env=env, stdout=terminal, stderr=terminal)
    shown = b""

    def read_until(part):
        nonlocal shown
        while part not in shown:
            shown += os.read(screen, 65_536)

    try:
        read_until(b"lab/vision")
        waiting(live, "watched")
        read_until(b"watched")
        assert b"\x1b[2K" in shown  # it erased the earlier drawing
        process.send_signal(signal.SIGINT)
        read_until(b"\x1b[?25h")
        assert process.wait(20) == 130
    finally:
        process.kill()
        os.close(screen)
        os.close(terminal)


def test_watch_in_a_pipe_outlasts_an_outage(pool):
    process = pool.spawn(admitq_command("status", "--watch", "--json"))
    wait_for(lambda: "\n" in pool.log_of(process))
    assert json.loads(pool.log_of(process).splitlines()[0])["seq"] == 0
    pool.server.stop()
    wait_for(lambda: "cannot reach Redis" in pool.log_of(process))
    pool.server.start()
    wait_for(lambda: pool.log_of(process).endswith("}\n"))


def test_json_logs_are_one_object_a_line(live):
    dashboard = start_dashboard(live, "--json-logs")
    standby = live.scheduler(None, "--json-logs")
    worker = live.worker("logged", "cpu=1", "nothing", env={"ADMITQ_JSON_LOGS": "1"})
    for process in (dashboard, standby, worker):
        process.terminate()
        assert process.wait(30) == 0
        lines = [json.loads(line) for line in live.log_of(process).splitlines()]
        assert {tuple(line) for line in lines} == {("at", "level", "logger", "message")}


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash on PATH")
def test_bash_completes_commands_and_values():
    script = """
        eval "$(admitq --show-completion)"
        COMP_WORDS=(admitq stat); COMP_CWORD=1; _admitq_completion admitq; echo "${COMPREPLY[*]}"
        COMP_WORDS=(admitq jobs --state w); COMP_CWORD=3; _admitq_completion admitq; echo "${COMPREPLY[*]}"
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["status", "waiting"], done.stderr
