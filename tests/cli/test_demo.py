"""`admitq demo`, from the checkout and as users install it."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress

import pytest

from admitq.local.children import admitq_command
from support.launch import ROOT
from support.pool import wait_for

PIP = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-I"]


def assert_tells_the_story(output):
    words = " ".join(output.split())
    assert "search ##++++++++++ uses 12 of quota 2, 10 borrowed" in words
    assert "search ##++++++++ uses 10 of quota 2, 8 borrowed, 2 waiting speech ## uses 2 of quota 2" in words
    assert "vision ######## uses 8 of quota 8" in words
    assert re.search(r"eviction_requested index-\d+ reclaimed for transcribe", words)
    assert re.search(r"job_admitted pretrain on node-[ab] and node-[ab]", words)
    assert "14 jobs finished, after 10 evictions" in words
    assert "verify passed" in words


@pytest.fixture
def source(launcher):
    """The files that the Dockerfile builds from, so that a file missing there is missed here too."""
    copy = launcher.folder / "source"
    copy.mkdir()
    build_stage = (ROOT / "Dockerfile").read_text().split("\nFROM ")[0]
    for name in (name for line in re.findall(r"^COPY (.*) \S+$", build_stage, re.M) for name in line.split()):
        assert f"!{name}" in (ROOT / ".dockerignore").read_text().split()
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, True, shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, copy)
    return copy


def install(launcher, what):
    """Into a new environment that has admitq's dependencies from this one, but not the checkout."""
    home = launcher.folder / "environment"
    venv.create(home, symlinks=True)
    launcher.run([*PIP, "--prefix", home, what])
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin" / "python"
    found = launcher.run([python, "-c", "import admitq.workers as w; print(w.__file__)"]).stdout
    assert found.startswith(str(packages))
    return [python, home / "bin" / "admitq"]


def test_a_built_wheel_runs_the_demo_with_no_redis_and_beside_a_users_own_modules(launcher, source):
    launcher.run([sys.executable, "-m", "build", "--no-isolation", source])
    (wheel,) = source.glob("dist/*.whl")
    admitq = install(launcher, wheel)
    shutil.rmtree(source)
    for name in ("workers", "events", "scheduler", "queue", "random"):
        (launcher.folder / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    archive = launcher.folder / "a-real-pools-archive"

    done = launcher.run(
        [*admitq, "demo"], env={"PATH": str(admitq[0].parent), "ADMITQ_ARCHIVE": str(archive)}
    )

    assert "imitation that keeps nothing" in done.stdout
    assert_tells_the_story(done.stdout)
    assert "\x1b" not in done.stdout
    assert (done.stderr, launcher.survivors(), archive.exists()) == ("", [], False)
    assert not list(launcher.scratch.glob("admitq-*"))


@pytest.mark.skipif(not shutil.which("git"), reason="git is not on PATH")
def test_an_install_from_a_git_url_runs_the_demo_on_a_terminal(launcher, source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        launcher.run([*git, *arguments], cwd=source)
    admitq = install(launcher, f"git+{source.as_uri()}")
    screen, terminal = pty.openpty()
    env = launcher.env | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    demo = subprocess.Popen([*admitq, "demo"], stdin=terminal, stdout=terminal, stderr=terminal, env=env)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # how Linux ends a terminal
        while chunk := os.read(screen, 65536):
            shown += chunk
    os.close(screen)

    assert demo.wait() == 0, shown
    assert_tells_the_story(re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode()))
    assert b"imitation" not in shown
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l") > 0  # it drew live, and the cursor is back
    assert launcher.survivors() == []


@pytest.mark.parametrize(("number", "moment"), [(signal.SIGINT, "2. "), (signal.SIGTERM, "Three teams")])
def test_an_interrupted_demo_leaves_nothing_behind(launcher, number, moment):
    demo = launcher.start(admitq_command("demo"))
    wait_for(lambda: moment in demo.printed())
    demo.send_signal(number)

    assert demo.wait() == 128 + number
    assert "Traceback" not in demo.printed()
    assert launcher.survivors() == []
    assert not list(launcher.scratch.iterdir())


def test_a_demo_that_is_killed_outright_takes_its_pool_along(launcher):
    demo = launcher.start(admitq_command("demo"))
    wait_for(lambda: "2. " in demo.printed())
    assert any("redis" in process.name() or "valkey" in process.name() for process in launcher.survivors())
    demo.kill()
    demo.wait()

    wait_for(lambda: not launcher.survivors(), "its processes to end")
