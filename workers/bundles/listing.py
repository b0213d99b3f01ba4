"""Which of a folder's files go into its copy. Git says what it ignores."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from admitq.events.errors import InputError

_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
# A git hook sets these, and they would point every call at the hook's repository.
_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def names_in(folder: Path) -> list[str]:
    """Sorted, and relative to it. Some may have been deleted."""
    if shutil.which("git") is None:
        return sorted(_without_git(folder))
    if (names := _in_repository(folder)) is None:
        names = _outside_repository(folder)
    if not names and set(os.listdir(folder)) - {".git"} and _git(folder, "check-ignore", ".").stdout:
        raise InputError(f"git ignores all of {folder}, so --snapshot would copy nothing")
    return sorted(set(_with_nested(folder, names)))


def _git(folder: Path, *words: str) -> "subprocess.CompletedProcess[bytes]":
    env = {name: value for name, value in os.environ.items() if name not in _ELSEWHERE} | {"LC_ALL": "C"}
    return subprocess.run(("git", *words), cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)


def _names(folder: Path, done: "subprocess.CompletedProcess[bytes]") -> list[str]:
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise InputError(f"git cannot list the files of {folder} for --snapshot: {cause}")
    return [os.path.normpath(os.fsdecode(name)) for name in done.stdout.split(b"\0") if name]


def _in_repository(folder: Path) -> list[str] | None:
    done = _git(folder, *_LIST)
    return None if done.returncode and b"not a git repository" in done.stderr else _names(folder, done)


def _outside_repository(folder: Path) -> list[str]:
    """An empty repository elsewhere lets git read the folder's .gitignore files."""
    with tempfile.TemporaryDirectory(prefix="admitq-") as empty:
        _git(Path(empty), "init", "--quiet", "--bare", "--template=")
        return _names(folder, _git(folder, f"--git-dir={empty}", "--work-tree=.", *_LIST))


def _with_nested(folder: Path, names: list[str]) -> Iterator[str]:
    """Git lists a submodule, or a repository inside another, as one name."""
    for name in names:
        if name == ".":
            continue
        yield name
        inner = os.path.join(folder, name)
        if os.path.lexists(os.path.join(inner, ".git")) and not os.path.islink(inner):
            yield from (f"{name}/{found}" for found in names_in(Path(inner)))


def _without_git(folder: Path) -> Iterator[str]:
    """What git would ignore is often secret, so it is not sent on a guess."""
    refusal = InputError(f"--snapshot needs git to tell which files of {folder} are ignored; install it")
    if any((parent / ".git").exists() for parent in folder.parents):
        raise refusal
    for parent, folders, files in os.walk(folder):
        if {".git", ".gitignore"} & {*folders, *files}:
            raise refusal
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in files + links)
