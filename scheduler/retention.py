"""Bounding the history: take a snapshot, archive, then trim what both cover.

A round works from Redis alone, never from a scheduler's memory. Every step may be cut short or
repeated, and two rounds may overlap.
"""

import fcntl
import logging
from collections import deque
from pathlib import Path

from admitq.events import chain as chains
from admitq.events import limits, snapshot_file, views
from admitq.events.codec import decode_page
from admitq.events.errors import DamagedError, LogError
from admitq.events.evolve import evolve
from admitq.events.store import keys, log, rows, snapshots
from admitq.events.store.archive import Archive, log_folder
from admitq.events.store.commit import read_head
from admitq.events.store.history import PoolHistory
from admitq.events.store.inbox import new_id
from admitq.events.store.link import Link
from admitq.events.store.segments import Segment, durable
from admitq.events.store.snapshots import Archived

logger = logging.getLogger("admitq.history")

SEGMENT_EVENTS = 50_000  # one job's story costs reading the segments that hold it
_JOBS_PER_QUEUE = 3  # that take as long to load and save


def is_due(link: Link) -> bool:
    """A large state is saved less often, so that saving it costs a bounded amount for each event."""
    every, seq = rows.read_config(link).snapshot_every, 0
    if listed := snapshots.headers(link):
        seq = max(listed)
        try:
            size = snapshot_file.read_header(listed[seq], snapshots.label(seq)).jobs
        except DamagedError:
            return True
        queues = link.call("HLEN", keys.view(views.QUEUES))
        every = max(every, size + (_JOBS_PER_QUEUE * queues if queues > limits.DECLARED else 0))
    return read_head(link).seq - seq >= every


def keep(link: Link, folder: Path | None) -> None:
    """One round. `link` must fail rather than reconnect, since Redis may come back with another log."""
    if folder is not None:
        snapshots.bind(link)
    keep_events = _take_snapshot(link, folder)
    archived = snapshots.archived(link)
    if archived is None:
        _trim(link, keep_events, None, "")
    elif folder is None:
        raise LogError(
            "this pool has an archive, but this scheduler has no --archive, so it trims nothing "
            "and Redis grows; give it the folder"
        )
    else:
        try:
            _archive_and_trim(link, log_folder(folder, archived.id), archived.id, keep_events)
        except OSError as error:
            raise LogError(
                f"cannot write the archive {folder} ({error.strerror}), so nothing is trimmed"
            ) from None
        except DamagedError as error:
            raise LogError(f"nothing is trimmed and Redis grows, since {error}") from None


def _take_snapshot(link: Link, folder: Path | None) -> int:
    """Returns the config's `keep_events`, from the log: a damaged view must not decide what goes."""
    history = PoolHistory(link, folder)
    state, chain = history.base(history.last)
    if state.seq < history.last:
        for page in history.pages(state.seq, history.last):
            chain = chains.extend(chain, page)
            for event in decode_page(page):
                evolve(state, event)
        snapshots.store(link, state.seq, snapshot_file.pack(state, chain))
    return state.config.keep_events


def _sound(link: Link, seq: int) -> bytes | None:
    data = snapshots.read(link, seq)
    try:
        snapshot_file.checked(data, seq, snapshots.label(seq))
    except DamagedError:
        return None
    return data


def _archive_and_trim(link: Link, folder: Path, archive_id: str, keep_events: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.warning("another round has locked %s, so this one archives and trims nothing", lock.name)
            return
        archived = snapshots.archived(link)
        if archived is not None and archived.id == archive_id:
            _check_folder(folder, archived)
            _set_aside(folder, archived)
            if (archived := _extend(link, folder, archived)) is not None:
                _trim(link, keep_events, Archive(folder, archived.seq), archive_id)


def _check_folder(folder: Path, archived: Archived) -> None:
    segments = Archive(folder, archived.seq).segments
    if archived.seq and not (segments and segments[-1].seal.chain == archived.chain):
        raise LogError(
            f"{folder} does not hold this pool's archive up to event {archived.seq}, so nothing is "
            "archived or trimmed and Redis grows; give every scheduler the same folder"
        )


def _set_aside(folder: Path, archived: Archived) -> None:
    """Redis does not vouch for these: a round was cut short, or a failover lost their events."""
    for draft in folder.glob(".*.draft"):
        draft.unlink()
    whole = Archive(folder)
    paths = [whole.snapshot_path(seq) for seq in whole.snapshots if seq > archived.seq]
    # Newest first, so that what is left is whole if this is cut short too.
    paths += [path for s in whole.segments[::-1] if s.last > archived.seq for path in (s.seal_path, s.path)]
    if paths:
        aside = folder / "unconfirmed" / new_id()
        aside.mkdir(parents=True)
        for path in filter(Path.exists, paths):
            path.rename(aside / path.name)
        logger.warning(
            "Redis has no record of the archive past event %d; moved that to %s", archived.seq, aside
        )


def _extend(link: Link, folder: Path, archived: Archived) -> Archived | None:
    """Archive the events up to each new snapshot, and the snapshot. None if another round came first."""
    archive = Archive(folder)
    seq, chain = archived.seq, bytes.fromhex(archived.chain)
    late = not seq and (log.first_seq(link) or 1) > 1  # the pool was trimmed before it had an archive
    if not seq and not late:
        archive.mark_beginning(1)
    for target in snapshots.headers(link):
        if target <= seq or (data := _sound(link, target)) is None:
            continue
        sealed = bytes.fromhex(snapshot_file.checked(data, target, snapshots.label(target)).chain)
        if late:
            archive.mark_beginning(target + 1)
            seq, chain, late = target, sealed, False
        written = seq < target
        while seq < target:
            segment = Segment(folder, seq + 1, min(target, seq + SEGMENT_EVENTS))
            chain = bytes.fromhex(segment.write(log.pages(link, seq, segment.last), chain).chain)
            seq = segment.last
        if chain != sealed:
            raise DamagedError(f"an event up to {seq} has been changed in Redis; run `admitq verify`")
        with durable(archive.snapshot_path(target)) as file:
            file.write(data)
        if written:
            before, archived = archived, Archived(archived.id, seq, chain.hex())
            if not snapshots.confirm(link, before, archived):
                return None
    return archived


def _trim(link: Link, keep_events: int, archive: Archive | None, archive_id: str) -> None:
    """Up to a sound snapshot that is not the newest, so that a damaged one has one to fall back on."""
    listed, first = list(snapshots.headers(link)), log.first_seq(link) or 1
    limit = read_head(link).seq - keep_events
    if archive is not None:
        limit = min(limit, archive.segments[-1].last if archive.segments else 0)
    base = next((seq for seq in reversed(listed[:-1]) if seq <= limit and _sound(link, seq)), None)
    if base is None:
        return
    if archive is not None:
        _read_back(link, archive, first, base)
    if snapshots.trim(link, first, base, archive_id):
        for seq in listed[: listed.index(base)]:
            snapshots.drop(link, seq)


def _read_back(link: Link, archive: Archive, first: int, base: int) -> None:
    """While Redis still has the events, a torn segment can be written again."""
    for segment in archive.segments:
        if first <= segment.first <= base:
            try:
                deque(segment.pages(), 0)
            except DamagedError as error:
                pages = segment.checked(log.pages(link, segment.first - 1, segment.last), "Redis")
                segment.write(pages, bytes.fromhex(segment.seal.previous))
                logger.warning("%s; wrote it again from Redis", error)
    # The trim before read back event `first` too. Damage to its segment, which Redis can no longer
    # mend, must not stop this one.
    deque(archive.pages(max(first if first > 1 else 0, archive.begins - 1), base), 0)
