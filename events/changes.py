"""What a batch of events changes in the views, and whom it concerns."""

from collections import defaultdict
from collections.abc import Mapping

from admitq.events import schema as e
from admitq.events import views
from admitq.events.arrays import ID_CHARS, array_of
from admitq.events.chores import chore_for
from admitq.events.codec import encode
from admitq.events.config import KEEP_JOBS
from admitq.events.effects import Effect, having
from admitq.events.records import End, Ending, Record, record_of
from admitq.events.state import Job, Node, Queue, State
from admitq.events.tree import subtree
from admitq.events.updates import Amendment, amendment_for

_NOTICES = having(Effect.TELLS_HOLDER)
_CHORES = having(Effect.CHORE)
_REGRANTING = having(Effect.REGRANTS)
_ENDING = having(Effect.ENDS_RUN | Effect.ENDS_MEMBER)
_BEGINNING = having(Effect.BEGINS_JOB)
_RECORDED = having(Effect.ENDS_JOB)
_NODES = having(Effect.NODES)
_CONFIGURING = having(Effect.SETTINGS)


def _table_of(job: Job | None) -> str | None:
    return None if job is None else views.RUNNING if job.run else views.WAITING


def _use_of(node: Node) -> tuple[int, ...]:
    return len(node.jobs), *node.space.free.values(), *node.space.devices


class Changes:
    """Call `notice` before each event is applied, and `settle` after the last."""

    _switched: tuple[str, ...] = ()  # paused or resumed
    _shown: Mapping[str, bytes] = {}  # the queues' rows before a new config, which may change few of many

    def __init__(self, state: State) -> None:
        self._state = state
        self._tables_before: dict[str, str | None] = {}
        self._postponed_before: dict[str, str | None] = {}
        self._regranted: dict[str, bool] = {}  # with whether its nodes must be told
        self._refused: list[str] = []
        self._ends: dict[str, End] = {}  # their records are far quicker to make in a row
        self._queues: set[str] = set()
        self._dropped: list[str] = []
        self._nodes: dict[str, object] = {}  # each with what its row showed before
        self._away: set[str] = set()  # nodes that may have come or gone with closures
        self._suspects = state.failures.suspects() if state.failures.counts else {}
        self._keys: set[str] = set()
        self._began_at = state.seq
        self._configured = state.seq == 0
        self._tasks_before = state.config.tasks or {}
        self._reserved = bool(state.reservations)
        self.written: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        self.deleted: defaultdict[str, list[str]] = defaultdict(list)
        self.signals: defaultdict[str, list[str | e.Event]] = defaultdict(list)  # by agent or holder
        self.gone_agents: list[str] = []
        self.chores: list[bytes] = []
        self.amendments: list[Amendment] = []
        self.records: defaultdict[Ending, dict[str, Record]] = defaultdict(dict)  # in the order of ends
        self.renewed: list[str] = []  # ids whose earlier record, if they have one, is out of date

    @property
    def jobs(self) -> list[str]:
        """With their arrays."""
        jobs = [*self._tables_before, *self._refused]
        return [*jobs, *{array for job in jobs if len(job) > ID_CHARS and (array := array_of(job))}]

    @property
    def keep_jobs(self) -> int:
        return self._state.config.keep_jobs or KEEP_JOBS

    @property
    def configured(self) -> bool:
        return self._configured

    def notice(self, event: e.Event) -> None:
        state, kind = self._state, type(event)
        if state.accounts.changed_at == state.seq:
            self._follow_accounts()
        if isinstance(event, e.JobEvent):
            job = state.jobs.get(event.job)
            if event.job not in self._tables_before:
                self._tables_before[event.job] = _table_of(job)
            if state.postponed or isinstance(event, e.Postponement):
                self._postponed_before.setdefault(
                    event.job, views.postponed_table(state.postponed.get(event.job))
                )
            if kind in _BEGINNING or (job is None and kind in _RECORDED):  # a job in the pool has none
                self.renewed.append(event.job)
                self._ends.pop(event.job, None)
            if kind in _RECORDED and not (job and kind is e.JobRejected):
                notice = state.postponed.get(event.job)
                self._ends[event.job] = event, job, job and job.shape, job and job.run, notice  # type: ignore[assignment]
            if kind is e.JobEnqueued:
                self._queues.add(event.queue)
            elif kind is not e.JobStarted:
                self._job_event(event, job)
        elif isinstance(event, e.CommandRejected | e.RetryAbandoned | e.TaskSkipped) and event.job:
            self._refused.append(event.job)
        elif isinstance(event, e.HoldExpired):
            self._free_hold(event.hold)
        elif kind in _NODES:
            name: str = event.node  # type: ignore[union-attr]
            self._nodes[name] = None
            if name in state.closures or kind is e.NodeDraining:
                self._away.add(name)
            if isinstance(event, e.NodeGone) and (agent := (node := state.nodes[event.node]).joined.agent):
                self.gone_agents.append(agent)
                self._regranted.update(dict.fromkeys(node.jobs, True))
        elif type(event) is e.QueueDropped:
            self._dropped.append(event.queue)
            self._queues.update(queue.name for queue in state.queues[event.queue].path)
        elif isinstance(event, e.QueueSwitched):
            self._switched += (event.queue,)
        elif kind in _CONFIGURING:
            if not self._configured:
                self._shown = {name: encode(views.queue_row(queue)) for name, queue in state.queues.items()}
            self._configured = True

    def spare_signal(self, job_id: str) -> None:
        """Its node has taken it from an offer, and so has the grant that the last event made."""
        self._regranted[job_id] = False

    def _follow_accounts(self) -> None:
        """Which keys an event has changed, and whose jobs that has moved, shows only after it."""
        accounts = self._state.accounts
        if accounts.changed_at == self._state.seq > self._began_at:
            self._keys |= accounts.changed
            self._queues.update(leaf.name for leaf in accounts.moved)

    def _job_event(self, event: e.Event, job: Job | None) -> None:
        assert isinstance(event, e.JobEvent)
        state, kind = self._state, type(event)
        self._queues.add(event.queue)
        if kind in _REGRANTING:
            self._regranted[event.job] = True
            if type(event) is e.JobUpdated:
                self._queues.add(event.to_queue or event.queue)
                if amendment := amendment_for(job, event):
                    self.amendments.append(amendment)
        if type(event) is e.JobAdmitted:
            self._touch(event.places)
            for seq in event.holds:
                self._free_hold(seq)
        elif job and job.run and kind in _ENDING:
            self._touch(job.run.places)
            for agent, rank in views.open_members(state, job):
                if type(event) is not e.MemberExited or rank == event.rank:
                    self.deleted[views.grants_table(agent)].append(views.grant_field(job, rank))
        holder = event.holder if type(event) is e.JobRejected else job and job.holder
        if holder and kind in _NOTICES:
            self.signals[holder].append(event)
        if kind in _CHORES and (chore := chore_for(state, event)):
            self.chores.append(encode(chore))

    def _free_hold(self, seq: int) -> None:
        self._touch(self._state.holds[seq].job.grant.held)

    def _touch(self, places: list[e.Place]) -> None:
        for place in places:
            if place.node not in self._nodes and (node := self._state.nodes.get(place.node)):
                self._nodes[place.node] = None if node.space.out else _use_of(node)

    def settle(self) -> None:
        state, written = self._state, self.written
        self._follow_accounts()
        for key in self._keys:
            if (account := state.accounts.by_key.get(key)) is None:
                self.deleted[views.LIMITS].append(key)
            else:
                written[views.LIMITS][key] = encode(views.limit_row(state, account))
        if self._configured:
            written[views.POOL].update(views.config_rows(state))
            self._settle_tasks()
            rows = ((name, encode(views.queue_row(queue))) for name, queue in state.queues.items())
            self._queues.update(name for name, row in rows if row != self._shown.get(name))
            # A grant's row carries some of its queue's settings.
            self._regranted.update({job_id: True for node in state.nodes.values() for job_id in node.jobs})
        for name in self._switched:
            self._queues.update(q.name for q in (subtree(state.queues[name]) if name in state.queues else ()))
        self._settle_jobs()
        changed: set[Queue] = set()
        for name in self._queues & state.queues.keys():
            changed.update(state.queues[name].path[:-1])
        for queue in changed:
            written[views.QUEUES][queue.name] = encode(views.queue_row(queue))
        if self._dropped:
            self.deleted[views.QUEUES] = self._dropped  # one that has come back is written after that
            if state.dropped_totals.admitted:
                written[views.POOL]["dropped"] = encode(state.dropped_totals)
        self._settle_nodes()
        if state.reservations:
            written[views.POOL]["reservations"] = views.reservations_row(state)
        elif self._reserved:
            self.deleted[views.POOL].append("reservations")

    def _settle_nodes(self) -> None:
        state = self._state
        if state.failures.counts or self._suspects:
            changed = state.failures.suspects().items() ^ self._suspects.items()
            self._nodes.update({name: None for name, _ in sorted(changed)})
        for name, before in self._nodes.items():
            if (node := state.nodes.get(name)) is None:
                self.deleted[views.NODES].append(name)
            elif _use_of(node) != before:  # a like job often takes the room that one has left
                self.written[views.NODES][name] = encode(views.node_row(state, node))
        for name in self._away:
            if row := views.away_row(state, name):
                self.written[views.AWAY][name] = row
            else:
                self.deleted[views.AWAY].append(name)

    def _settle_tasks(self) -> None:
        if tasks := views.task_rows(self._state):
            self.written[views.TASKS] = tasks
        if gone := [name for name in self._tasks_before if name not in tasks]:
            self.deleted[views.TASKS] = gone
            if not tasks:
                self.deleted[views.POOL].append(views.TASKS)

    def _settle_jobs(self) -> None:
        state, written = self._state, self.written
        for job_id, before in self._tables_before.items():
            job = state.jobs.get(job_id)
            table = _table_of(job)
            if job and table:
                written[table][job_id] = encode(views.job_row(job))
            if before and before != table:
                self.deleted[before].append(job_id)
        for job_id, before in self._postponed_before.items():
            if table := views.postponed_table(state.postponed.get(job_id)):
                written[table][job_id] = encode(state.postponed[job_id])
            if before and before != table:
                self.deleted[before].append(job_id)
        for job_id, end in self._ends.items():
            if record := record_of(end):
                self.records[record.state][job_id] = record
        for job_id, is_news in self._regranted.items():
            if (job := state.jobs.get(job_id)) is not None:
                for agent, rank in views.open_members(state, job):
                    field = views.grant_field(job, rank)
                    written[views.grants_table(agent)][field] = encode(views.grant_row(state, job, rank))
                    if is_news:
                        self.signals[agent].append(field)
