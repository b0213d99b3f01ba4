"""Jobs that use their grant: devices, checkpoints and gangs. Each leaves notes in a folder."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from admitq import Requeue, current_grant

GANG_ENVIRONMENT = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_hoard = []


def note(folder, kind, **facts):
    grant = current_grant()
    facts |= {"pid": os.getpid(), "rank": grant.rank, "attempt": grant.attempt, "node": grant.node}
    with open(folder / kind, "a") as file:
        file.write(json.dumps(facts) + "\n")


def notes(folder, kind):
    path = folder / kind
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.01)


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def look(gate=None, watched=()):
    """What the job sees, and which of the watched processes were there when it began."""
    seen = {
        "pid": os.getpid(),
        "devices": current_grant().devices,
        "visible": os.environ["CUDA_VISIBLE_DEVICES"],
        "survivors": [pid for pid in watched if exists(pid)],
        "gang": {name: os.environ[name] for name in GANG_ENVIRONMENT if name in os.environ},
    }
    if gate:
        note(gate.parent, "started", **seen)
        wait_for_file(gate)
    return seen


def hoard(size):
    _hoard.append(b"x" * size)
    return os.getpid()


def mark(folder, name):
    note(folder, "order", name=name)


def _polls(folder):
    while not current_grant().stopping:
        if not notes(folder, "started"):
            note(folder, "started")
        time.sleep(0.01)
    time.sleep(0.1)  # long enough for a SIGTERM to arrive
    note(folder, "checkpoint")


def _handles(folder, then):
    def handler(*_):
        note(folder, "checkpoint")
        then()

    signal.signal(signal.SIGTERM, handler)
    _sleeps(folder)


def _sleeps(folder, **facts):
    note(folder, "started", **facts)
    time.sleep(300)


def _requeue():
    raise Requeue


def _stubborn(folder):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "300"], start_new_session=True)
    orphan = subprocess.run(
        ["sh", "-c", "sleep 300 >/dev/null & echo $!"], start_new_session=True, stdout=subprocess.PIPE
    )
    _sleeps(folder, tree=[os.getpid(), child.pid, int(orphan.stdout)])


def train(folder, manner):
    """Its first attempt runs until it is stopped. A later one returns what is left of the first."""
    if current_grant().attempt > 1:
        first = notes(folder, "started")[0]
        return [pid for pid in first.get("tree", [first["pid"]]) if exists(pid)]
    if manner == "sleeps":
        _sleeps(folder)
    elif manner == "stubborn":
        _stubborn(folder)
    elif manner.startswith("handler"):
        _handles(folder, _requeue if manner == "handler requeues" else lambda: sys.exit(1))
    _polls(folder)
    if manner == "returns":
        return "done early"
    raise ValueError("half saved") if manner == "polls and fails" else Requeue


def requeue_once():
    if current_grant().attempt == 1:
        raise Requeue
    return current_grant().attempt


def _connect():
    """Rank 0 gets a connection to each of the others, and they get theirs to it."""
    grant, address = current_grant(), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if grant.rank == 0:
        with socket.create_server(address) as server:
            return [server.accept()[0] for _ in range(grant.members - 1)]
    while True:
        try:
            return [socket.create_connection(address)]
        except ConnectionRefusedError:
            time.sleep(0.01)


def gather():
    grant = current_grant()
    own = {"node": grant.node, "nodes": grant.nodes, **look()}
    peers = _connect()
    if grant.rank:
        return peers[0].sendall(json.dumps(own).encode() + b"\n")
    return [own, *(json.loads(peer.makefile().readline()) for peer in peers)]


def member(folder, culprit=None, fault=None, on_hangup="sleep"):
    """On the first attempt, the members connect, and then the culprit commits its fault.

    As with a collective operation, the others learn of it from their broken connection.
    """
    grant = current_grant()
    if grant.attempt > 1:
        return f"rank {grant.rank}, attempt {grant.attempt}"
    peers = _connect()
    note(folder, "started")
    if grant.rank == culprit:
        while len(notes(folder, "started")) < grant.members:
            time.sleep(0.01)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        peers[0].close()
        raise Requeue if fault == "requeue" else ValueError("bad batch")
    if on_hangup == "return":
        return "too early"
    peers[0].recv(1)
    note(folder, "hung up")
    if on_hangup == "raise":
        raise ConnectionError("closed by peer")
    if on_hangup == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return time.sleep(300)


def flaky_member(folder):
    """Rank 1 fails the first time."""
    rank = current_grant().rank
    note(folder, "started")
    _connect()
    if rank == 1 and not notes(folder, "failed"):
        note(folder, "failed")
        raise ValueError("bad batch")
    return f"rank {rank}"
