"""From a command to its events. A command that cannot be carried out is refused before its first event."""

from collections.abc import Callable
from typing import Any

from msgspec import to_builtins

from admitq.events import commands as c
from admitq.events import formats
from admitq.events import schema as e
from admitq.events.answers import Answer
from admitq.events.config import NodeConfig
from admitq.events.config_parser import parse_config, parse_node
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.state import Job, Queue, State
from admitq.events.units import parse_quantity
from admitq.scheduler import closing, guard_rails, intake, lifecycle, postponed, queue_names, updates
from admitq.scheduler.journal import Journal
from admitq.scheduler.policy.preemption import stop_request
from admitq.scheduler.refusals import RefusedError, refuse


def decide(journal: Journal, command: c.Command) -> Answer | None:
    if isinstance(command, c.Request) and command.id in journal.state.commands:
        return None
    try:
        _HANDLERS[type(command)](journal, command)
    except (RefusedError, InputError) as error:
        return refuse(
            journal, command, error.reason if isinstance(error, RefusedError) else "invalid", str(error)
        )
    return None


def _live_job(state: State, job_id: str) -> Job:
    if (job := state.jobs.get(job_id)) is None:
        raise RefusedError("unknown_job", f"job {quoted(job_id)} is neither waiting nor running")
    return job


def _cancel(journal: Journal, command: c.Cancel) -> None:
    live = command.job in journal.state.jobs
    if command.job in journal.state.accounts.retries and (not live or command.reason == "cancelled"):
        journal.emit(e.RetryAbandoned(job=command.job, command=command.id, actor=command.actor))
        if not live and command.job not in journal.state.postponed:
            return
    if not live and (waiting := journal.state.postponed.get(command.job)):
        # A stale notice that an earlier enqueueing is gone must not end this one.
        if command.reason == "cancelled" or command.ticket in (None, waiting.command):
            postponed.cancel(journal, command)
        return
    if not live and not command.reply:
        return  # RQ's cancel and delete also cover jobs that never reached the pool, or have left it
    job = _live_job(journal.state, command.job)
    if command.ticket not in (None, job.ticket, job.successor and job.successor.command):
        return
    if job.run is None:
        lifecycle.remove(journal, job, command.reason, command.id, command.actor)
    elif command.reason == "cancelled" and (
        not job.run.stop or job.run.stop.reason != "cancelled" or job.successor
    ):
        journal.emit(stop_request(job, journal.now, "cancelled", None, command.id, command.actor))


def _evict(journal: Journal, command: c.Evict) -> None:
    job = _live_job(journal.state, command.job)
    if job.run is None:
        raise RefusedError(
            "not_running", f"job {job.id} is waiting, so there is nothing to evict; cancel removes it"
        )
    if job.run.stop is None:
        journal.emit(stop_request(job, journal.now, "operator", None, command.id, command.actor))


def _pause(journal: Journal, command: c.Pause) -> None:
    if (queue := journal.state.queues.get(command.queue)) is None:
        queue_names.check_new_queue(journal, command.queue)
        queue_names.check_spelling(journal.state, command.queue)
        if not command.paused or lifecycle.refusal(journal, command.queue):
            raise RefusedError(
                "unknown_queue", f"there is no queue {command.queue}; `admitq status` lists them"
            )
        guard_rails.check_declared(
            config := journal.state.config, config.queue(command.queue).settings, command.queue
        )
    elif not command.paused and (causes := _other_pauses(queue)):
        raise RefusedError("still_paused", f"queue {queue.name} stays paused because {' and '.join(causes)}")
    switch = e.QueuePaused if command.paused else e.QueueResumed
    journal.emit(switch(queue=command.queue, command=command.id, actor=command.actor))


def _other_pauses(queue: Queue) -> list[str]:
    causes = [f"queue {above.name} is paused" for above in queue.path[1:] if above.switched_off]
    return causes + ["the config has it paused"] * queue.settings.paused


def _apply(journal: Journal, command: c.Apply) -> None:
    state = journal.state
    config = parse_config(command.config)
    started_with = state.startup_config
    if command.at_startup and started_with and config.following(started_with, 0) == started_with:
        return
    config = config.following(state.config, journal.now)
    parents = {name[:cut] for name in config.queues for cut, letter in enumerate(name) if letter == "/"}
    queue_names.check_spellings(parents.union(config.queues))
    for name in parents & state.queues.keys():
        if state.queues[name].shapes:
            raise RefusedError(
                "not_a_leaf", f"queue {name} holds jobs, so it cannot be given child queues yet"
            )
    for name in config.nodes.keys() & state.nodes.keys():
        if state.nodes[name].joined.agent is not None:
            raise RefusedError(
                "name_taken", f"a worker already runs as node {name}; [nodes] is for agentless ones"
            )
    for hold in [hold for hold in state.holds.values() if hold.job.shape.queue.name in parents]:
        lifecycle.expire_hold(journal, hold)
    declared = state.config.nodes
    journal.emit(
        e.ConfigApplied(config=config, at_startup=command.at_startup, command=command.id, actor=command.actor)
    )
    for name, spec in config.nodes.items():
        if spec != declared.get(name):
            closing.join(journal, _joined(name, spec, command), command)
    for name in [name for name in declared if name not in config.nodes and name in state.nodes]:
        closing.retire(journal, state.nodes[name], command)
    closing.quarantine(journal)


def _joined(name: str, spec: NodeConfig, command: c.Apply | c.Join) -> e.NodeJoined:
    join = command if isinstance(command, c.Join) else None
    return e.NodeJoined(
        node=name,
        agent=join.agent if join else None,
        resources=spec.resources,
        labels=spec.labels,
        queues=spec.queues,
        ordered=join.ordered if join else False,
        address=join.address if join else None,
        command=command.id,
        actor=command.actor,
        format=join.format if join else formats.NEWEST,
        flavor=spec.flavor,
    )


def _join(journal: Journal, command: c.Join) -> None:
    state = journal.state
    spec = parse_node(to_builtins(command.spec), command.node)
    if command.agent in state.agents:
        return
    if (before := state.nodes.get(command.node)) is not None and before.joined.agent is None:
        raise RefusedError(
            "name_taken", f"the config declares an agentless node {command.node}; use another name"
        )
    closing.join(journal, _joined(command.node, spec, command), command)
    if command.unhealthy is not None:
        closing.health(
            journal, c.Health(id=command.id, agent=command.agent, healthy=False, line=command.unhealthy)
        )


def _leave(journal: Journal, command: c.Leave) -> None:
    state = journal.state
    if (node := state.agents.get(command.agent)) is not None:
        lifecycle.node_goes(journal, node, "silent" if command.lost else "stopped", lost=command.lost)
    for job in list(state.holders.get(command.agent, {}).values()):
        _end_admit(journal, job, "lost")


def _granted(journal: Journal, job_id: str, token: str) -> Job | None:
    """The job, if this is its present grant. A stale report is a repeat or comes too late, and is dropped."""
    job = journal.state.jobs.get(job_id)
    return job if job is not None and job.run is not None and job.run.token == token else None


def _start(journal: Journal, command: c.Start | c.Finish) -> None:
    if (job := _granted(journal, command.job, command.token)) and (run := job.grant).started_at is None:
        node = run.places[0].node
        journal.emit(e.JobStarted(job=job.id, queue=job.shape.queue.name, attempt=job.attempt, node=node))


def _finish(journal: Journal, command: c.Finish) -> None:
    if command.started:
        _start(journal, command)
    if (job := _granted(journal, command.job, command.token)) is not None:
        if command.again and _may_return(job, command):
            lifecycle.expect_retry(journal, job)
        node = job.grant.places[0].node
        lifecycle.member_exits(journal, job, command.rank, command.outcome, command.cause, command.used)
        if command.next:
            lifecycle.hand_over(journal, node, *command.next)
        if journal.state.failures.counts:
            closing.quarantine(journal)


def _may_return(job: Job, command: c.Finish) -> bool:
    """Or its keys would wait for a retry that has been cancelled or rejected already."""
    run = job.grant
    if command.rank or 0 in (run.exits or ()) or command.outcome not in ("failed", "finished"):
        return False
    given_up = (run.stop and run.stop.reason == "cancelled") or (job.keys and job.keys.refused)
    return job.successor is not None or not given_up


def _charge(journal: Journal, command: c.Charge) -> None:
    if (job := _granted(journal, command.job, command.token)) is None:
        raise RefusedError("stale_grant", f"that run of job {quoted(command.job)} has ended")
    if job.keys is None or all(account.name != command.key for account in job.keys.costs):
        raise RefusedError("unknown_limit", f"job {job.id} is not charged to a limit {quoted(command.key)}")
    size = parse_quantity(round(abs(command.cost), 3), "the cost")
    journal.emit(
        e.LimitCharged(
            job=job.id,
            queue=job.shape.queue.name,
            key=command.key,
            cost=-size if command.cost < 0 else size,
            command=command.id,
            actor=command.actor,
        )
    )


def _withdraw(journal: Journal, command: c.Withdraw) -> None:
    if (job := journal.state.jobs.get(command.job)) is not None and job.holder is not None:
        _end_admit(journal, job, command.outcome, command.cause)
        closing.quarantine(journal)


def _end_admit(journal: Journal, job: Job, outcome: e.Exit, cause: str | None = None) -> None:
    state = journal.state
    if job.run is None:
        lifecycle.remove(journal, job, "holder_lost" if outcome == "lost" else "withdrawn")
        return
    lifecycle.settle(journal, job, dict.fromkeys(range(job.shape.members), outcome), cause)
    for name in dict.fromkeys(place.node for place in job.grant.held):
        if name not in state.config.nodes and not state.nodes[name].jobs:
            lifecycle.node_goes(journal, state.nodes[name], "removed", lost=False)


def _skip(journal: Journal, skip: c.Skip) -> None:
    journal.emit(
        e.TaskSkipped(task=skip.task, queue=skip.queue, due_at=skip.due_at, job=skip.job, command=skip.id)
    )


_HANDLERS: dict[type, Callable[[Journal, Any], None]] = {
    c.Enqueue: intake.enqueue,
    c.Check: intake.check,
    c.Postpone: postponed.postpone,
    c.Cancel: _cancel,
    c.Evict: _evict,
    c.Update: updates.update,
    c.Pause: _pause,
    c.Drain: closing.drain,
    c.Health: closing.health,
    c.Apply: _apply,
    c.Join: _join,
    c.Leave: _leave,
    c.Start: _start,
    c.Finish: _finish,
    c.Withdraw: _withdraw,
    c.Charge: _charge,
    c.Skip: _skip,
    c.Explain: lambda journal, command: None,  # a question, which whoever drives the core answers
}
