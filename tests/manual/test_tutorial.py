"""docs/tutorial.md, followed from the top: its files are saved, and its commands print what it shows."""

import re
import shlex
import signal

import pytest

from admitq.local.server import free_port
from support.launch import ROOT
from support.pool import wait_for

# The one `sh` block installs admitq, which the tests have already.
BLOCKS = re.findall(
    r"^```(console|python|toml)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S
)
ONLY_LOOKS = ("status", "jobs", "why", "log")


def shows(shown, printed):
    """`...` is any text within a line, or alone any lines. Spacing and the length of rules do not count."""

    def plain(text):
        return re.sub("─+", "─", " ".join(text.split()))

    def words(line):
        return "[^\n]*".join(re.escape(part).replace(r"\ ", r"\s") for part in plain(line).split("..."))

    lines = ["(?s:.*)" if line == "..." else words(line) for line in shown.splitlines()]
    return re.fullmatch(r"\s*".join(lines), "\n".join(map(plain, printed.splitlines()))) is not None


class Reader:
    def __init__(self, launcher):
        self.launcher = launcher
        self.env = {"ADMITQ_URL": f"redis://localhost:{free_port()}"}
        self.up = None

    def save(self, text):
        (self.launcher.folder / text.splitlines()[0].removeprefix("# ")).write_text(text)

    def type(self, line, shown):
        command = shlex.split(line)

        def printed_as_shown():
            done = self.launcher.run(command, env=self.env)
            print(f"$ {line}\n{done.stdout}{done.stderr}")
            # The page gives both of `cancel`'s answers. Which one comes is a race with the job's exit.
            printed = re.sub(r"Asked job (\S+) to stop", r"Cancelled job \1", done.stdout + done.stderr)
            return shows(shown, printed)

        if command[1] == "up":
            self.up = self.launcher.start([*command, "--port", "0"], env=self.env)
            wait_for(lambda: shows(shown, self.up.printed()), line)
        elif command[1] in ONLY_LOOKS:  # a person types more slowly than the pool acts
            wait_for(printed_as_shown, line)
        else:
            assert printed_as_shown(), line


def test_the_tutorial_goes_as_its_page_says(launcher):
    reader = Reader(launcher)

    for language, text in BLOCKS:
        if language == "console":
            for step in re.split(r"^\$ ", text, flags=re.M)[1:]:
                reader.type(*step.split("\n", 1))
        else:
            reader.save(text)

    reader.up.send_signal(signal.SIGINT)
    assert reader.up.wait(45) == 0
    assert launcher.survivors() == []


@pytest.mark.parametrize(
    ("shown", "printed"),
    [("", "an error"), ("a ... c", "a b d"), ("a ...", "a b\nan error"), ("...\na\nb", "b\na")],
)
def test_other_output_than_the_page_shows_is_noticed(shown, printed):
    assert not shows(shown, printed)
