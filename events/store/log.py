"""Reading the log stream."""

from collections.abc import Iterator
from typing import Any

from admitq.events.errors import DamagedError
from admitq.events.store import keys
from admitq.events.store.link import Link, Words

_PAGE = 300  # the lists of a longer reply would set off garbage collections, at a third of a replay


def _entries(reply: list[Any]) -> list[tuple[int, bytes]]:
    return [(int(entry_id[: entry_id.index(b"-")]), fields[1]) for entry_id, fields in reply]


def first_seq(link: Link) -> int | None:
    """The oldest event that has not been trimmed."""
    found = _entries(link.call("XRANGE", keys.LOG, "-", "+", "COUNT", 1))
    return found[0][0] if found else None


def entry(link: Link, seq: int) -> bytes | None:
    found = _entries(link.call("XRANGE", keys.LOG, f"{seq}-0", f"{seq}-0"))
    return found[0][1] if found else None


def pages(link: Link, after: int = 0, until: int | None = None) -> Iterator[list[bytes]]:
    """The events after one seq and up to another, as JSON. Redis skips what is trimmed; this does not."""

    def read(seq: int) -> Words:
        return "XRANGE", keys.LOG, f"{seq + 1}-0", "+" if until is None else f"{until}-0", "COUNT", _PAGE

    ahead = None
    while until is None or after < until:
        reply = ahead() if ahead else link.call(*read(after))
        if not reply and until is None:
            return
        if not reply or reply[-1][0] != b"%d-0" % (after + len(reply)):
            seqs = [seq for seq, _ in _entries(reply)]
            missing = next((want for want, seq in enumerate([*seqs, 0], after + 1) if seq != want))
            raise DamagedError(f"the log in Redis lacks event {missing}", missing)
        page, after = [fields[1] for _, fields in reply], after + len(reply)
        del reply
        ahead = link.read_ahead(*read(after)) if len(page) == _PAGE and after != until else None
        yield page
        if ahead is None and until is None:
            return


def wait_for_more(link: Link, after: int, timeout_ms: int) -> bool:
    return bool(link.call("XREAD", "COUNT", 1, "BLOCK", timeout_ms, "STREAMS", keys.LOG, f"{after}-0"))
