"""A node's reports and the jobs that it is handed, as its scripts take and give them."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from rq.defaults import RQ_KEY_PREFIX

from admitq.events.store.link import Script, Word, Words
from admitq.events.views import GrantRow
from admitq.workers.process.bulk import CALL_BYTES, JOB_BYTES

REPORT = Script(__package__, "rq", "grant", "hashes", "handover", "sequels", "report")
decode_grant = msgspec.json.Decoder(GrantRow).decode


class Delivery(msgspec.Struct, gc=False):
    field: bytes
    grant: GrantRow
    job_hash: list[bytes]  # empty if the job must not run, and bulk.UNREAD if its process must read it


class Entry(NamedTuple):
    """One report, as report.lua reads it."""

    kind: str
    field: bytes
    queue: str
    announce: int
    detail: Word = ""
    payload: str | bytes = ""
    stamps: str = ""
    seconds: str = ""
    terms: bytes = b""
    used: bytes = b""


def token_in(field: bytes) -> bytes:
    return field.partition(b"\n")[0]


def read_deliveries(reply: list[list[bytes]]) -> list[Delivery]:
    deliveries = [Delivery(field, decode_grant(row), job_hash) for field, row, job_hash in reply]  # type: ignore[arg-type]
    for it in deliveries:
        if not it.grant.token:  # the row of an offer
            it.grant.token, _, it.grant.job, _ = it.field.decode().split("\n", 3)
    return deliveries


def report_args(agent: str, node: str, token: str, entries: Iterable[Entry]) -> Words:
    """With a new `token`, an offered job may take the room of each job that has ended."""
    return RQ_KEY_PREFIX, agent, node, JOB_BYTES, CALL_BYTES, token, *chain.from_iterable(entries)


def read_receipt(reply: Any) -> tuple[list[bytes], list[Delivery]]:
    """The ends that only RQ's own code can record, and the jobs that were taken."""
    unwritten, taken = reply
    return unwritten, read_deliveries(taken)
