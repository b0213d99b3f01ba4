"""Closing nodes and opening them again: drains, health checks and quarantine."""

from collections.abc import Iterable
from operator import attrgetter

from msgspec import UNSET
from msgspec.structs import replace

from admitq.events import commands as c
from admitq.events import limits
from admitq.events import schema as e
from admitq.events.closures import closes, lasting, parse_gpus
from admitq.events.errors import InputError
from admitq.events.names import printable, quoted
from admitq.events.state import Node, State
from admitq.scheduler import lifecycle
from admitq.scheduler.journal import Journal
from admitq.scheduler.policy.preemption import stop_request
from admitq.scheduler.refusals import RefusedError

_place_of = attrgetter("kind", "gpu")  # a node has at most one closure in each


def closures_of(state: State, name: str) -> list[e.Closure]:
    """A drain that an older scheduler logged is a plain one."""
    closures, node = state.closures.get(name, []), state.nodes.get(name)
    if node and node.drained and node.drained_by != ["worker"] and not closes(closures):
        return [*closures, e.Closure(kind="plain", since=state.at)]
    return closures


def _log(
    journal: Journal,
    name: str,
    closures: list[e.Closure],
    command: c.Request | None = None,
    reason: str | None = None,
    by_worker: bool | None = None,
) -> None:
    drained_by: list[e.Drainer] = ["operator"] if closes(closures) else []
    if by_worker is None:
        by_worker = name in journal.state.nodes and "worker" in journal.state.nodes[name].drained_by
    if by_worker:
        drained_by.append("worker")
    journal.emit(
        e.NodeDraining(
            node=name,
            draining=bool(drained_by),
            command=command.id if command else None,
            actor=command.actor if command else None,
            drained_by=drained_by,
            closures=closures,
            reason=reason or UNSET,
        )
    )


def _close(journal: Journal, name: str, added: list[e.Closure], command: c.Request | None = None) -> None:
    """Each takes the place of its like, and has that one's reason if it gives none."""
    if (node := journal.state.nodes.get(name)) is not None:
        lifecycle.clear_promises(journal, node, "node_draining")
    closures = {_place_of(closure): closure for closure in closures_of(journal.state, name)}
    for closure in added:
        if closure.kind == "plain" and ("keep", None) in closures:
            closure = replace(closure, kind="keep")
        before = closures.pop(("plain", None), None) if closure.kind == "keep" else None
        before = closures.get(_place_of(closure), before)
        closures[_place_of(closure)] = replace(
            closure, reason=closure.reason or (before.reason if before else None)
        )
    _log(journal, name, list(closures.values()), command, added[0].reason)


def _evict(journal: Journal, name: str, gpus: Iterable[int], command: str | None, actor: str | None) -> None:
    """The jobs on those devices, or with none every job of the node."""
    node, out = journal.state.nodes.get(name), set(gpus)
    for job in list(node.jobs.values()) if node else ():
        on_them = any(place.node == name and out.intersection(place.devices) for place in job.grant.held)
        if job.grant.stop is None and (on_them or not out):
            journal.emit(stop_request(job, journal.now, "drain", None, command, actor))


def drain(journal: Journal, command: c.Drain) -> None:
    state, name = journal.state, command.node
    node = state.nodes.get(name)
    if command.agent is not None:
        if node is not None and node.joined.agent == command.agent:
            _drain_by_worker(journal, node, command)
        return
    gpus = parse_gpus(command.gpus, "a GPU's number")
    asked = _asked_for(command, gpus, journal.now) if command.draining else []
    if node is None and not (name in state.closures and lasting([*state.closures[name], *asked])):
        raise RefusedError("unknown_node", f"there is no node {quoted(name)}; `admitq nodes` lists them")
    if not command.draining:
        _undo(journal, command, gpus)
        return
    if node is not None and gpus and gpus[-1] >= (count := len(node.space.devices)):
        has = f"its GPUs are numbered from 0 to {count - 1}" if count else "it has none"
        raise InputError(f"node {name} has no GPU {gpus[-1]}; {has}")
    _close(journal, name, asked, command)
    if command.evict and command.closes_at is None:
        _evict(journal, name, gpus, command.id, command.actor)


def _asked_for(command: c.Drain, gpus: list[int], now: int) -> list[e.Closure]:
    reason = command.reason and printable(command.reason)
    closure = e.Closure(
        kind="keep" if command.keep else "plain", reason=reason, actor=command.actor, since=now
    )
    if command.closes_at is None:
        return [replace(closure, kind="gpu", gpu=gpu) for gpu in gpus] or [closure]
    if gpus:
        raise InputError("a time is for the whole node; take a GPU out when it is due, or give no GPU")
    return [replace(closure, kind="at", closes_at=command.closes_at)]


def _drain_by_worker(journal: Journal, node: Node, command: c.Drain) -> None:
    """It is shutting down, or follows `rq suspend` and `rq resume`. The last also ends a plain drain."""
    closures = closures_of(journal.state, node.name)
    if command.draining:
        lifecycle.clear_promises(journal, node, "node_draining")
    elif node.drained_by != ["operator"]:  # or a repeat of the resume would end a later drain
        closures = lasting(closures)
    _log(journal, node.name, closures, command, by_worker=command.draining)
    if command.draining and command.evict:
        _evict(journal, node.name, (), command.id, command.actor)


def _undo(journal: Journal, command: c.Drain, gpus: list[int]) -> None:
    """It lifts what it can. If that is nothing, it is refused with what holds the node."""
    state, name = journal.state, command.node
    node, before = state.nodes.get(name), closures_of(state, name)
    if gpus:
        _log(journal, name, [closure for closure in before if closure.gpu not in gpus], command)
        return
    retired = node is not None and _is_retired(state, node)
    left = [e.Closure(kind="plain", since=journal.now)] if retired else []
    if node and not (lasting(before) if retired else before) and (cause := _other_cause(state, node)):
        raise RefusedError("still_draining", f"node {name} keeps draining because {cause}")
    _log(journal, name, left, command)


def _is_retired(state: State, node: Node) -> bool:
    return node.joined.agent is None and node.name not in state.config.nodes


def _other_cause(state: State, node: Node) -> str | None:
    if "worker" in node.drained_by:
        return "its worker is shutting down, or `rq suspend` holds it; start it again, or run `rq resume`"
    if node.health and not node.health.healthy:
        return f"its health check fails: {node.health.line or 'it printed nothing'}"
    if _is_retired(state, node):
        return "the config no longer has it; put it back under [nodes], and apply that"
    return None


def retire(journal: Journal, node: Node, command: c.Apply) -> None:
    """An agentless node that the config has dropped leaves with its last grant."""
    if node.jobs:
        _close(journal, node.name, [e.Closure(kind="plain", actor=command.actor, since=journal.now)], command)
    else:
        lifecycle.node_goes(journal, node, "removed", lost=False)


def join(journal: Journal, joined: e.NodeJoined, command: c.Apply | c.Join) -> None:
    """The node takes the place of any of its name, and a plain drain ends."""
    closures = closures_of(journal.state, joined.node)
    if (before := journal.state.nodes.get(joined.node)) is not None and before.joined.agent:
        lifecycle.node_goes(journal, before, "replaced", lost=True)
    journal.emit(joined)
    if lasting(closures) != closures:
        _log(journal, joined.node, lasting(closures), command, "it joined again")


def health(journal: Journal, command: c.Health) -> None:
    if (node := journal.state.agents.get(command.agent)) is None:
        return
    line = printable(command.line)[: limits.NAME_CHARS]
    if (command.healthy, line) != ((node.health.healthy, node.health.line) if node.health else (True, "")):
        if not command.healthy:
            lifecycle.clear_promises(journal, node, "node_draining")
        journal.emit(e.NodeHealth(node=node.name, healthy=command.healthy, line=line, command=command.id))


def close_due(journal: Journal) -> None:
    """Each `drain --at` whose time has come evicts what is left, and becomes a `drain --keep`."""
    state = journal.state
    for name in sorted(name for name, at in state.closing.items() if at <= journal.now):
        closures = closures_of(state, name)
        due = next(closure for closure in closures if closure.kind == "at")
        kept = replace(due, kind="keep", closes_at=None, since=journal.now)
        if (node := state.nodes.get(name)) is not None:
            lifecycle.clear_promises(journal, node, "node_draining")
        others = [closure for closure in lasting(closures) if closure.kind not in ("at", "keep")]
        _log(journal, name, [*others, kept], reason=due.reason)
        _evict(journal, name, (), None, due.actor)


def quarantine(journal: Journal) -> None:
    """Close the nodes that have failed `quarantine_after` jobs which succeed elsewhere."""
    state = journal.state
    if not (most := state.config.quarantine_after):
        return
    for name in sorted(name for name, count in state.failures.counts.items() if count >= most):
        if all(closure.kind != "quarantine" for closure in state.closures.get(name, ())):
            reason = state.failures.describe(name)
            _close(journal, name, [e.Closure(kind="quarantine", reason=reason, since=journal.now)])
