"""From a caller's folder, through a real Redis, to a run's private copy."""

import os
import random
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from admitq.events import limits
from admitq.events.errors import InputError
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.bundles import copies, store
from admitq.workers.bundles.packing import Folder


@pytest.fixture
def link(module_pool):
    return Link(module_pool.redis)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setattr(copies, "_ROOT", str(tmp_path / "copies"))
    return tmp_path / "copies"


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def git(folder, *words):
    who = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", *who, *words], cwd=folder, check=True, capture_output=True)


def write(folder, *names, ignore=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(name))
    if ignore:
        (folder / ".gitignore").write_text(ignore)


def repository(folder, *names, ignore=None):
    write(folder, *names, ignore=ignore)
    git(folder, "init", "--template=")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "-m", "first")


@contextmanager
def copied(link, folder):
    with (
        store.stored(link, Folder(folder).pack, ["a"]) as bundle,
        copies.private_copy(link, bundle, "w") as at,
    ):
        yield Path(at)


def names_copied(link, folder):
    with copied(link, folder) as copy:
        return {
            str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_symlink() or path.is_file()
        }


def test_it_has_tracked_and_untracked_files_as_they_are_now_and_none_that_git_ignores(link, work):
    repository(work, "a.py", "deleted.py", "forced.log", "was/file", "pipe", ignore="*.log\ndata/\n")
    odd = ["-rf", "two\nlines", "ü ber", os.fsdecode(b"\xff"), "long/" + "n" * 200]
    write(work, "new.py", "x.log", "data/big", *odd)
    (work / "deleted.py").unlink()
    shutil.rmtree(work / "was")
    (work / "was").write_text("a file now")
    (work / "pipe").unlink()
    os.mkfifo(work / "pipe")
    assert names_copied(link, work) == {".gitignore", "a.py", "forced.log", "new.py", "was", *odd}


def test_files_keep_their_bytes_and_modes_and_travel_in_pieces(link, work):
    modes, data = {"run.sh": 0o755, "key": 0o400, "shared": 0o664}, random.randbytes(3 * store.PIECE_BYTES)
    for name, mode in modes.items():
        (work / name).write_bytes(data)
        (work / name).chmod(mode)
    with copied(link, work) as copy:
        assert {path.name: path.stat().st_mode & 0o7777 for path in copy.iterdir()} == modes
        assert (copy / "key").read_bytes() == data
    (bundle,) = link.redis.zrange(keys.BUNDLES, -1, -1)
    assert max(map(len, link.redis.lrange(keys.bundle(bundle.decode()), 0, -1))) == store.PIECE_BYTES


def test_a_subfolder_is_copied_alone_under_its_repositorys_rules(link, work):
    repository(work, "top.py", "sub/a.py", ignore="*.log\nscratch/\n")
    write(work, "sub/b.py", "sub/c.log", "scratch/d.py")
    assert names_copied(link, work / "sub") == {"a.py", "b.py"}
    with pytest.raises(InputError, match="git ignores all of"):
        Folder(work / "scratch")


def test_submodules_and_nested_repositories_follow_their_own_rules(link, work, tmp_path):
    repository(tmp_path / "lib", "lib.py", ignore="*.o")
    repository(work, "a.py")
    git(work, "submodule", "add", str(tmp_path / "lib"), "lib")
    git(work, "submodule", "add", str(tmp_path / "lib"), "absent")
    git(work, "submodule", "deinit", "--force", "absent")
    repository(work / "nested", "n.py", ignore="*.tmp")
    write(work, "lib/x.o", "lib/new.py", "nested/x.tmp")
    inner = {"lib/lib.py", "lib/new.py", "lib/.gitignore", "nested/n.py", "nested/.gitignore"}
    assert names_copied(link, work) == {"a.py", ".gitmodules", *inner}


def test_a_folder_needs_no_repository_and_needs_git_only_to_ignore(link, work, monkeypatch):
    assert names_copied(link, work) == set()
    write(work, "a.py", "sub/.env", ignore=".env")
    assert names_copied(link, work) == {"a.py", ".gitignore"}
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="needs git"):
        Folder(work)
    (work / ".gitignore").unlink()
    assert names_copied(link, work) == {"a.py", "sub/.env"}


def test_a_link_leads_into_the_copy_or_where_it_led_before(link, work, tmp_path):
    repository(work, "a.py", "moved/b")
    write(tmp_path, "set/b")
    shutil.rmtree(work / "moved")
    links = {"near": "a.py", "far": work / "a.py", "up": "../set", "moved": tmp_path / "set", "broken": "no"}
    for name, target in links.items():
        (work / name).symlink_to(target)
    with copied(link, work) as copy:
        found = {name: os.readlink(copy / name) for name in links}
    outside = str(tmp_path / "set")
    assert found == {"near": "a.py", "far": "a.py", "up": outside, "moved": outside, "broken": "no"}
    assert (tmp_path / "set/b").exists()


def test_search_paths_lead_into_the_copy_but_an_environment_stays_where_it_is(link, work, tmp_path):
    write(work, "src/a.py", "built/b.py", "venv/pyvenv.cfg", "venv/bin/python", ignore="built")
    (tmp_path / "alias").symlink_to(work)
    given = {
        "PYTHONPATH": f"{work}/src:{tmp_path}/alias:src::built:/lib",
        "PATH": f"{work}/venv/bin",
        "OUT": str(work),
    }
    with copied(link, work) as copy:
        expected = given | {"PYTHONPATH": f"{copy}/src:{copy}:{copy}/src::{work}/built:/lib"}
        assert copies.anchored(Folder(work).portable(given), str(copy)) == expected
        assert os.readlink(copy / "venv") == str(work / "venv")


def test_too_much_is_refused_unread_and_the_largest_files_are_named(work):
    write(work, "a.py", "data/one", "data/two", "ignored", ignore="ignored")
    for name, size in {"data/one": 40_000_000, "data/two": 59_000_000, "ignored": 10**9}.items():
        os.truncate(work / name, size)
    Folder(work)
    os.truncate(work / "data/two", 60_000_000)
    with pytest.raises(
        InputError, match=r"take 100.1 MB; the limit is 100 MB.* data/two \(60 MB\), data/one"
    ):
        Folder(work)


def test_a_file_that_grows_past_the_limit_meanwhile_is_refused(link, work):
    write(work, "log")
    folder = Folder(work)
    os.truncate(work / "log", limits.BUNDLE_BYTES + 1)
    with pytest.raises(InputError, match="grew"), store.stored(link, folder.pack, ["a"]):
        pass


def test_each_run_has_its_own_copy_which_goes_whatever_it_made_of_it(link, work, root):
    write(work, "sub/a")
    with copied(link, work) as first:
        (first / "sub/a").write_text("changed")
        (first / "sub").chmod(0o500)
        with copied(link, work) as second:
            assert [(copy / "sub/a").read_text() for copy in (first, second)] == ["changed", "sub/a"]
    assert list(root.iterdir()) == []


def test_a_killed_runs_copy_is_a_leftover(link, module_pool, work, root):
    write(work, "a")
    script = (
        "import os, sys, redis; from admitq.events.store.link import Link\n"
        "from admitq.workers.bundles import copies; copies._ROOT = sys.argv[1]\n"
        "with copies.private_copy(Link(redis.from_url(sys.argv[2])), sys.argv[3], 'w'):\n"
        "    os.kill(os.getpid(), 9)"
    )
    with store.stored(link, Folder(work).pack, ["a"]) as bundle:
        subprocess.run([sys.executable, "-c", script, root, module_pool.url, bundle], check=False)
    assert len(list(root.glob("*/w/a"))) == 1
    copies.remove_leftovers()
    assert list(root.iterdir()) == []


@pytest.mark.parametrize("names", [["../../../escaped"], ["out", "out/escaped"]])
def test_an_archive_cannot_write_outside_its_copy(link, tmp_path, root, names):
    def pack(sink):
        with tarfile.open(fileobj=sink, mode="w|gz") as tar:
            for member in map(tarfile.TarInfo, names):
                if member.name == "out":
                    member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
                tar.addfile(member)

    with (
        store.stored(link, pack, ["a"]) as bundle,
        pytest.raises(copies.UnpackError, match="outside"),
        copies.private_copy(link, bundle, "w"),
    ):
        pass
    assert (list(root.iterdir()), (tmp_path / "escaped").exists()) == ([], False)


def test_a_run_whose_bundle_has_gone_says_so(link):
    with pytest.raises(store.GoneError, match="--snapshot"), copies.private_copy(link, "none", "w"):
        pass
