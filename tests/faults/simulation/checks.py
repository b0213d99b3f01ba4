"""What must hold after every write, at every start of a job, and once all is calm."""

from collections import Counter, defaultdict
from functools import cache

from faults.simulation.rq_keys import ENDS, look

from admitq.events import schema as e
from admitq.events import views
from admitq.events.codec import decode_event
from admitq.events.evolve import evolve
from admitq.events.invariants import violations
from admitq.events.state import State
from admitq.events.store import keys
from admitq.events.units import GPU, ONE, to_amounts

_VIEWS = """
local found = {}
for _, key in ipairs(redis.call('KEYS', 'admitq:grants:*')) do KEYS[#KEYS + 1] = key end
for _, key in ipairs(KEYS) do found[#found + 1] = { key, redis.call('HGETALL', key) } end
return found
"""
_view = cache(lambda table: keys.view(table).encode())
_TABLES = [keys.view(table) for table in views.TABLES]


class Checks:
    def __init__(self, world):
        self._world = world
        self._server = world.server
        self._asks = {}  # by token, also of the grants that a rewind has undone
        self._granted = {}  # by token: the size and the flavor
        self._starts = Counter()
        self._callers = {}  # by debt: the last agent that has called it
        self._called = set()
        self.forget_log()

    def forget_log(self):
        self.state, self.log, self._ends = State(), [], {}
        self._world.limited.forget_log()
        self._world.maintenance.forget_log()
        self._given_up = set()  # the jobs that the scheduler has failed

    def after_commit(self):
        state = self.state
        entries, tables = self._server.ask(
            ("XRANGE", keys.LOG, f"{state.seq + 1}-0", "+"), ("EVAL", _VIEWS, len(_TABLES), *_TABLES)
        )
        for _, (_, data) in entries:
            self._world.note("log", data)
            event = decode_event(data)
            assert event.at >= state.at, "the log's time runs backward"
            self._world.flood.before(event, state)
            evolve(state, event)
            self._world.flood.after(event, state)
            self.log.append(data)
            self._notice(event)
            self._world.limited.notice(event)
            self._world.maintenance.notice(event)
        assert not (wrong := violations(state)), wrong
        stored = {
            (key, field, row)
            for key, flat in tables
            for field, row in zip(flat[::2], flat[1::2], strict=True)
        }
        wanted = {(_view(table), field.encode(), row) for table, field, row in views.all_rows(state)}
        assert stored == wanted, f"the views have {stored - wanted}, and lack {wanted - stored}"

    def _notice(self, event):
        self._world.seen[e.type_name(event)] += 1
        if isinstance(event, e.NodeDraining):
            self._world.seen.update(f"closed: {closure.kind}" for closure in event.closures)
        if isinstance(event, e.EvictionRequested):
            self._world.seen[f"stop: {event.reason}"] += 1
        lost = isinstance(event, e.JobReleased) and event.reason == "max_losses"
        if lost or isinstance(event, e.JobExpired | e.JobRejected):
            self._given_up.add(event.job)
        if isinstance(event, e.JobAdmitted):
            self._asks[event.token] = self.state.jobs[event.job].shape.resources
            self._check_places(event)
            for place in event.places:
                node = self.state.nodes[place.node]
                assert not node.draining, "a closed node got a job"
                assert node.space.out.isdisjoint(place.devices), "a GPU that is out got a job"
        elif isinstance(event, e.JobReleased):
            self._ends[event.job] = event.outcome.encode()
        elif isinstance(event, e.JobExpired | e.JobRejected):
            self._ends[event.job] = b"failed"
        elif isinstance(event, e.JobCancelled):
            self._ends[event.job] = b"canceled" if event.reason == "cancelled" else event.reason.encode()

    def _check_places(self, event):
        later, nodes = (
            self.state.jobs[event.job].shape.later,
            [self.state.nodes[p.node] for p in event.places],
        )
        assert {node.joined.flavor for node in nodes} == {event.flavor}, f"job {event.job} mixes flavors"
        assert not later.flavors or event.flavor in later.flavors, f"job {event.job} has a wrong flavor"
        if later.within:
            domains = {node.joined.labels.get(later.within, node.name) for node in nodes}
            assert len(domains) == 1, f"job {event.job} is not within one {later.within}"
        self._granted[event.token] = (len(nodes), event.flavor or "")

    def started(self, process, task):
        world, node, grant = self._world, process.node, task.grant
        world.note(node.name, "starts", task.field)
        if grant.token not in self._granted:
            self._asks[grant.token], self._granted[grant.token] = world.flood.started(grant), (1, "")
        assert (grant.members, grant.flavor) == self._granted[grant.token], "the node is told another grant"
        used, devices = Counter(), defaultdict(int)
        for running in filter(None, (other.grant for other in node.processes)):
            used.update(asked := self._asks[running.token])
            for device in running.devices:
                devices[device] += min(ONE, asked[GPU])
        over = used - Counter(to_amounts(node.resources))
        assert not over and max(devices.values(), default=0) <= ONE, f"node {node.name} is overrun"
        world.limited.started(grant)
        world.maintenance.started(node)
        self._starts[task.field] += 1
        if world.rewound:
            return
        assert self._starts[task.field] == 1, f"{task.field} starts twice"
        if grant.on_disconnect == "stop":
            assert process.grant, f"job {grant.job} starts after its node's lease has ended"
            tokens = {
                p.grant.token
                for n in world.nodes
                for p in n.processes
                if p.grant and p.grant.job == grant.job
            }
            assert len(tokens) == 1 or world.clock_jumped, f"two runs of job {grant.job} overlap"

    def called_back(self, job_id, task):
        world, before = self._world, self._callers.get(task.field)
        world.seen["callback"] += 1
        if before is not None and not world.rewound:
            (alive,) = self._server.raw(("HEXISTS", keys.BEATS, before))
            assert not alive, f"the callback of job {job_id} is called again, and no node was lost"
        self._callers[task.field] = task.agent
        self._called.add(job_id)

    def _jobs(self):
        jobs = self._world.jobs
        return zip(jobs.items(), look(self._server, jobs), strict=True)

    def after_rq_write(self):
        for (job_id, job), found in self._jobs():
            status, listed, started, registries, tickets = found
            named = len(tickets) > 1 and [ticket for ticket in tickets if ticket]
            assert len(tickets) <= job.enqueueings and not (named and len(set(named)) < len(named)), (
                f"job {job_id} has two results for one enqueueing: {found}"
            )
            if job.enqueueings == 1 and not job.meddled_with:
                agree = (
                    listed == (status == b"queued")
                    and (started or status != b"started")
                    and registries == ((status,) if status in ENDS else ())
                    and len(tickets) == (status in (b"finished", b"failed"))
                )
                assert agree, f"RQ's keys disagree about job {job_id}: {found}"

    def unfinished(self):
        """What is still to do, or None."""
        if self.state.jobs:
            return f"the pool still has {list(self.state.jobs)}"
        if self.state.accounts.retries:
            return f"keys still wait for the retries of {list(self.state.accounts.retries)}"
        if any(process.grant for node in self._world.nodes for process in node.processes):
            return "a job still runs"
        if self._server.raw(("EXISTS", keys.CALLBACKS))[0]:
            return "a failure callback is still owed"
        for (job_id, job), found in self._jobs():
            status, listed, started, *_ = found
            if self._world.flood.stays_deferred(job_id):
                continue
            if listed or started or status not in (b"", *ENDS):
                return f"job {job_id} is left in RQ's keys: {found}"
            if status and job.enqueueings == 1 and not job.meddled_with and status != self._ends.get(job_id):
                return f"job {job_id} is {status} in RQ, and {self._ends.get(job_id)} in the log"
            plain = job.enqueueings == 1 and not job.meddled_with and not self._world.rewound
            if plain and (job_id in self._called) != (job.has_callback and job_id in self._given_up):
                return f"job {job_id} has had a callback that it was not owed, or lacks one"
            if not (status or job.meddled_with or self._world.rewound):
                return f"job {job_id} has vanished"
        return self._world.postponing.difference(self.state) or self._world.flood.unfinished()
