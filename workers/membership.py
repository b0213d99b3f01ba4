"""A node's joining of the pool."""

import socket
import time
from dataclasses import dataclass, field

from admitq.events import formats, views
from admitq.events.commands import Join
from admitq.events.config import NodeConfig
from admitq.events.errors import InputError
from admitq.events.store import beats, inbox, keys, rows
from admitq.events.store.link import Link
from admitq.workers.processes import Recycling

_BEATS_MISSED = 2.5


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    name: str
    spec: NodeConfig
    ordered: bool = False  # drain the queues in the order in which they are named
    address: str | None = None
    processes: int | None = None
    recycling: Recycling = field(default_factory=Recycling)
    burst: bool = False
    max_jobs: int | None = None
    max_idle_s: float | None = None


def name_is_free(link: Link, name: str) -> bool:
    """False while a former holder of the name may still be running jobs that must not overlap."""
    node = rows.read_row(link, views.NODES, name, views.NodeRow)
    if node is None:
        return True
    if node.agent is None:
        raise InputError(f"the config declares an agentless node {name}; give this worker another --name")
    if (beat := beats.last_beat(link, node.agent)) is None:
        return True
    patience_ms = 1000 * _BEATS_MISSED * beats.interval_s(rows.read_config(link).node_timeout_ms / 1000)
    newer_beats = 0  # one may be a dead worker's last, held up on its way
    while link.now_ms() - beat.at < patience_ms:
        time.sleep(0.1)
        before, beat = beat, beats.last_beat(link, node.agent) or beat
        if (newer_beats := newer_beats + (beat.at > before.at)) > 1:
            raise InputError(f"a worker named {name} is already running; give this one another --name")
    grants = rows.read_table(link, views.grants_table(node.agent), views.GrantRow)
    if any(grant.on_disconnect == "stop" for grant in grants.values()):
        return False
    # Or it could still record a job's end while our join, which gives its jobs up, is in the inbox.
    link.call("HDEL", keys.BEATS, node.agent)
    return True


def announce(link: Link, options: NodeOptions, agent: str) -> str:
    """Returns the node's address."""
    address = options.address or _own_address(link)
    command = Join(
        id=f"join-{agent}",
        actor=inbox.current_actor(),
        node=options.name,
        agent=agent,
        spec=options.spec,
        ordered=options.ordered,
        address=address,
        format=formats.NEWEST,
    )
    inbox.send(link, command)
    return address


def _own_address(link: Link) -> str:
    """The address from which this host reaches Redis is the one that other nodes most likely reach too."""
    wire = link.wire()
    wire.send(("PING",))
    with wire.twin() as probe:
        address = "127.0.0.1" if probe.family == socket.AF_UNIX else probe.getsockname()[0]
    wire.receive()
    wire.close()
    return str(address)
