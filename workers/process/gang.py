"""How a gang's members find each other, and how rank 0 learns of their ends."""

import socket
import time
from collections.abc import Iterator
from contextlib import suppress

from admitq.events import views
from admitq.events.errors import UnavailableError
from admitq.events.store import beats, keys, rows
from admitq.events.store.link import Link, pairs
from admitq.workers import causes
from admitq.workers.grant import Requeue
from admitq.workers.process.bulk import RETRY_S, insist
from admitq.workers.process.protocol import Board, Stopping
from admitq.workers.writes import write

EVICTIONS = ("preempted", "reclaimed", "operator", "drain")
_KEPT_S = 30 * 86_400
_AFTERWARDS_S = 600
_REPORT_MS = 250  # for a member that has dropped its connections to say why
_POLL_S = 0.05


class MemberFailedError(Exception):
    pass


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _variables(grant: views.GrantRow, nodes: list[str], address: str | None, port: int) -> dict[str, str]:
    """What torchrun would tell a process. `nodes` has one name for each member, by rank."""
    local_rank, local_size, node_rank = 0, 1, grant.rank
    if not grant.torchrun and nodes:  # with none, the grant is gone and this process is about to be killed
        own = nodes[grant.rank]
        local_rank, local_size = grant.local_rank, nodes.count(own)
        node_rank = list(dict.fromkeys(nodes)).index(own)
    run_id = f"{grant.job}-{grant.seq}"  # not the token, which permits writes, while this gets into logs
    values = {
        "RANK": grant.rank,
        "WORLD_SIZE": grant.members,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "NODE_RANK": node_rank,
        "GROUP_RANK": node_rank,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": run_id,
    }
    if grant.torchrun:  # the program may be torchrun itself, which takes its flags' defaults from these
        values |= {f"PET_{name}": values[name] for name in ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT")}
        values |= {"PET_NNODES": grant.members, "PET_RDZV_ID": run_id}
        values["PET_NPROC_PER_NODE"] = len(grant.devices) or 1
    return {name: str(value) for name, value in values.items()}


def alone(grant: views.GrantRow) -> dict[str, str]:
    """The variables of a `torchrun` job with one member, so that a gang's script runs there too."""
    return _variables(grant, [], "127.0.0.1", _free_port())


def _stop_was_late(job: views.JobRow, run: views.RunRow) -> bool:
    """Whether a resumable job was past its time limit when it was evicted. It fails all the same."""
    if not job.later.resumable or job.time_limit_ms is None or run.started_at is None or run.stop is None:
        return False
    return run.stop.reason in EVICTIONS and run.stop.at >= run.started_at + job.time_limit_ms


class Gang:
    def __init__(self, link: Link, grant: views.GrantRow, board: Board) -> None:
        self._link = link
        self._grant = grant
        self._board = board
        self._key = keys.gang(grant.token)
        self._nodes: list[str] | None = None

    def rendezvous(self) -> dict[str, str]:
        """Only rank 0's host knows which of its ports is free, so the others wait for its word."""
        grant = self._grant
        port = self._announce_port() if grant.rank == 0 else self._await_port()
        return _variables(grant, self.nodes(), grant.lead_address, port)

    def nodes(self) -> list[str]:
        if self._nodes is None:
            job = insist(self._job)
            self._nodes = [place.node for place in job.run.places] if job and job.run else []
        return self._nodes

    def await_members(self) -> None:
        """Rank 0 has returned. Raises unless every other member does too."""
        finished: set[bytes] = set()
        for entry in self._entries():
            if entry.get(b"outcome") == b"finished":
                finished.add(entry[b"rank"])
            elif entry.get(b"outcome") == b"failed":
                raise MemberFailedError(f"member {entry[b'rank'].decode()} of the gang failed")
            elif b"outcome" in entry or (not entry and self._board.stopping == Stopping.GANG_BROKEN):
                raise Requeue
            if len(finished) == self._grant.members - 1:
                return

    def was_interrupted(self) -> bool:
        """Rank 0 is about to fail the job. True if the cause is an eviction, a `Requeue` or a lost node.

        A member that goes takes its connections along, so the others fail long before they hear why.
        This waits until each member has reported, or its node has shown that it is alive.
        """
        self._board.concluding = True
        since = None
        while True:
            with suppress(UnavailableError):
                since = since or self._link.now_ms() + _REPORT_MS
                if (interrupted := self._verdict(since)) is not None:
                    self._board.concluding = False
                    return interrupted
            time.sleep(_POLL_S)

    def _verdict(self, since: int) -> bool | None:
        if (job := self._job()) is None or (run := job.run) is None:
            return True
        if run.stop is not None and run.stop.reason != "member_failed":
            return not _stop_was_late(job, run)
        ends = {int(entry[b"rank"]): entry[b"outcome"] for entry in self._ends()}
        if next((end for end in ends.values() if end != b"finished"), None) == b"requeued":
            return True
        verdict: bool | None = False
        for name in {place.node for rank, place in enumerate(run.places) if rank and rank not in ends}:
            node = rows.read_row(self._link, views.NODES, name, views.NodeRow)
            if node is None or node.agent is None or node.joined_at > run.admitted_at:
                return True
            if (beat := beats.last_beat(self._link, node.agent)) is None or beat.at < since:
                verdict = None
        return verdict

    def _job(self) -> views.JobRow | None:
        row = rows.read_job(self._link, self._grant.job)
        return row if row and row.run and row.run.token == self._grant.token else None

    def _ends(self) -> list[dict[bytes, bytes]]:
        entries = (pairs(fields) for _, fields in self._link.call("XRANGE", self._key, "-", "+"))
        return [entry for entry in entries if b"outcome" in entry]

    def failures(self) -> str:
        """The tracebacks of the members that have failed, to go with rank 0's."""
        texts = {}
        with suppress(UnavailableError):
            for entry in self._ends():
                if entry[b"outcome"] == b"failed":
                    texts[entry[b"rank"].decode()] = entry[b"text"].decode(errors="replace")
        return "".join(f"\nMember {rank} failed:\n{text}" for rank, text in texts.items())

    def note_failure(self, cause: str, at: float = 0.0) -> None:
        """Rank 0's own, so that it has a place among the others'. `at` is when it was, if not just now."""
        ago_ms = round(1000 * (time.monotonic() - at)) if at else 0
        with suppress(UnavailableError):
            write(
                self._link,
                ("XADD", self._key, "*", "cause", cause, "ago_ms", ago_ms),
                ("EXPIRE", self._key, _KEPT_S),
            )

    def first_cause(self) -> str:
        """That of the member which failed first. Empty if none has given one."""
        found: list[tuple[int, int, str]] = []
        for entry_id, fields in insist(lambda: self._link.call("XRANGE", self._key, "-", "+")):
            if cause := (entry := pairs(fields)).get(b"cause", b"").decode():
                at_ms = int(entry_id.partition(b"-")[0]) - int(entry.get(b"ago_ms", 0))
                # A death takes longer to be reported than the errors that it causes in the others.
                found.append((at_ms - _REPORT_MS * causes.is_death(cause), len(found), cause))
        return min(found)[-1] if found else ""

    def disband(self) -> None:
        with suppress(UnavailableError):
            self._link.call("EXPIRE", self._key, _AFTERWARDS_S)

    def _announce_port(self) -> int:
        port = _free_port()
        entry = ("XADD", self._key, "MAXLEN", 10 * self._grant.members, "*", "port", port)
        insist(lambda: write(self._link, entry, ("EXPIRE", self._key, _KEPT_S)))
        return port

    def _await_port(self) -> int:
        return next(int(entry[b"port"]) for entry in self._entries() if b"port" in entry)

    def _entries(self) -> Iterator[dict[bytes, bytes]]:
        """From the start and without end. An empty one means that nothing has come for a moment."""
        cursor = b"0-0"
        while True:
            try:
                reply = self._link.call("XREAD", "BLOCK", 200, "STREAMS", self._key, cursor)
            except UnavailableError:
                time.sleep(RETRY_S)
                reply = None
            for entry_id, fields in reply[0][1] if reply else [(cursor, [])]:
                cursor = entry_id
                yield pairs(fields)
