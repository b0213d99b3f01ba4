"""Sending commands to the scheduler, and waiting for its answers."""

import getpass
import os
import socket
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from admitq.events import limits
from admitq.events.answers import Answer
from admitq.events.codec import check_size, encode
from admitq.events.commands import Command, Request
from admitq.events.errors import WaitTimeoutError
from admitq.events.names import check_name, printable
from admitq.events.store import keys
from admitq.events.store.link import Link, Script, Words

_SEND = Script(__package__, "send")
_NO_ANSWER = encode(Answer(0, "unanswered", "the answer was lost; `admitq log` shows what was done"))


class Letter(msgspec.Struct, gc=False):
    id: str
    at: int
    body: bytes


def new_id() -> str:
    return os.urandom(8).hex()


@cache
def _login() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user need not have a name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


def process_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}"


def current_actor() -> str:
    """Self-declared: it tells colleagues apart, and proves nothing."""
    # A miss in `os.environ` raises twice, which takes a fifteenth of an enqueue.
    known = getattr(os.environ, "_data", None)
    given = os.environ.get("ADMITQ_ACTOR") if known is None or b"ADMITQ_ACTOR" in known else None
    return printable(given or _login())[: limits.NAME_CHARS]


def checked_actor(given: str | None) -> str:
    return current_actor() if given is None else check_name(given, "the actor")


def xadd(command: Command) -> Words:
    """The Redis command that sends it, for a caller's own transaction. A full Redis refuses this one."""
    return "XADD", keys.INBOX, "*", "command", check_size(encode(command))


def send(link: Link, *commands: Command) -> str:
    """Returns the last one's inbox id."""
    bodies = [check_size(encode(command)) for command in commands]
    return str(link.run(_SEND, [keys.INBOX, keys.NOTHING], bodies).decode())


def ask(link: Link, request: Request, timeout_s: float) -> Answer:
    return ask_all(link, [request], timeout_s)[0]


def ask_all(link: Link, requests: Sequence[Request], timeout_s: float) -> list[Answer]:
    """They are answered in order, so it waits only for the last."""
    for request in requests:
        request.reply = True
    send(link, *requests)  # type: ignore[arg-type]
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        if reply := link.call("BLPOP", keys.reply(requests[-1].id), 1):
            reads = [("LINDEX", keys.reply(request.id), 0) for request in requests[:-1]]
            earlier = link.batch([*reads, ("DEL", *(read[1] for read in reads))])[:-1] if reads else []
            return [msgspec.json.decode(answer or _NO_ANSWER, type=Answer) for answer in (*earlier, reply[1])]
    raise WaitTimeoutError(
        f"the scheduler has not answered in {timeout_s:g} s; the request stays in its inbox"
    )


def read_command(cursor: str, count: int, block_ms: int | None) -> Words:
    block = () if block_ms is None else ("BLOCK", block_ms)
    return "XREAD", "COUNT", count, *block, "STREAMS", keys.INBOX, cursor


def letters(reply: Any) -> list[Letter]:
    found = []
    for raw_id, fields in reply[0][1] if reply else ():
        entry_id = raw_id.decode()
        found.append(Letter(entry_id, int(entry_id[: entry_id.index("-")]), fields[1]))
    return found


def position(entry_id: str) -> tuple[int, int]:
    at, _, serial = entry_id.partition("-")
    return int(at), int(serial)
