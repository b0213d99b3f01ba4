"""The code of a past release, from the repository's own history."""

import subprocess
import sys

import pytest

from support.pool import TESTS

FORMAT_1 = "24603ea"


class Release:
    def __init__(self, commit, folder):
        command = ["git", "archive", commit, "src", "events", "scheduler", "workers"]
        done = subprocess.run(command, cwd=TESTS.parent, capture_output=True)
        if done.returncode:
            pytest.skip(f"this checkout lacks commit {commit}")
        subprocess.run(["tar", "-x", "-C", folder], input=done.stdout, check=True)
        self.env = {"PYTHONPATH": f"{folder / 'src'}:{TESTS}"}

    def spawn(self, pool, *arguments):
        return pool.spawn([sys.executable, "-m", "admitq", *arguments], self.env)

    def run(self, pool, *arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=pool.env | self.env, capture_output=True, text=True, timeout=90)
