"""What `admitq run` adds to a program: its folder, its variables and its output file.

It is kept in the job's hash, beside the arguments. None of it enters the log.
"""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

LAUNCH_FIELD = "admitq_launch"
JOB, ATTEMPT, INDEX = "ADMITQ_JOB", "ADMITQ_ATTEMPT", "ADMITQ_INDEX"
# These say which installation PATH leads to, so the worker's must not go with the caller's PATH.
INSTALLATION = ("VIRTUAL_ENV", "PYTHONHOME", "CONDA_PREFIX", "CONDA_DEFAULT_ENV")


class LaunchError(Exception):
    """The program cannot be started on this node."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


class Launch(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    folder: str  # the caller's
    env: dict[str, str] = {}
    output: str | None = None  # with its placeholders, and perhaps relative to `folder`
    name: str = ""  # the job's, for `output`
    index: int | None = None  # in an array
    bundle: str | None = None  # the stored copy of `folder`, if it runs in one
    terminal: bool = False  # `--pty`

    def environment(self, base: Mapping[str, str], folder: str, job: str, attempt: int) -> dict[str, str]:
        """`folder` is where the program runs."""
        found = {name: value for name, value in base.items() if name not in (*INSTALLATION, INDEX)}
        found |= {"PWD": folder, **self.env, JOB: job, ATTEMPT: str(attempt)}
        return found if self.index is None else found | {INDEX: str(self.index)}

    def output_path(self, job: str, rank: int) -> Path | None:
        if self.output is None:
            return None
        job, name = _file_name(job), _file_name(self.name)
        return Path(self.folder, self.output.format(job=job, name=name, index=self.index or 0, rank=rank))


def _file_name(text: str) -> str:
    """A job's name is text, and must not choose the folder."""
    return text.replace("/", "_") if text.strip(".") else "_"
