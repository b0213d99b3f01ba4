"""One term of leadership: read commands, decide, and commit, until a commit fails."""

import logging
import re
import time
from collections.abc import Container
from typing import Any

from rq.defaults import RQ_KEY_PREFIX

from admitq.events import commands as c
from admitq.events.answers import Answer
from admitq.events.changes import Changes
from admitq.events.codec import decode_command
from admitq.events.errors import InputError, UnavailableError
from admitq.events.schema import Event, JobAdmitted, JobEnqueued
from admitq.events.state import State
from admitq.events.store import inbox, keys
from admitq.events.store.commit import COMMIT, Commit, Head
from admitq.events.store.lease import LEASE_MS
from admitq.events.store.link import Link, to_ms
from admitq.events.store.records import DAMAGED
from admitq.scheduler import limit_sources
from admitq.scheduler.core import Core
from admitq.scheduler.demand_desk import DemandDesk
from admitq.scheduler.liveness import CHECK_EVERY_MS, Liveness
from admitq.scheduler.offers import Offers
from admitq.scheduler.policy.budget import Bounds
from admitq.scheduler.policy.faults import Faults, FaultyPassError
from admitq.scheduler.refusals import refuse

logger = logging.getLogger("admitq.scheduler")

# Both keep a commit to a few milliseconds of Redis's time.
COMMANDS_PER_BATCH = 256
EVENTS_PER_BATCH = 512
_PASSES_PER_BATCH = 4  # on behalf of timers; the lease must not run out meanwhile
_LAG_MS = 1000
# Commands that keep coming gather for this long, since a commit costs as much as several jobs do.
_GATHER_S, _GATHER_S_PER_RUN = 0.003, 0.00004
_TAKE = re.compile(rb',"(next|vacancy)":\[')
RETRY_FAULTS_MS = 60_000
_FAULTY = "it hit a fault in admitq; please report it, with the traceback in the scheduler's output"


class DeposedError(Exception):
    """Another scheduler leads, or the log is not what this one remembers."""


class FaultyCommandError(Exception):
    """A command hit a fault in admitq itself. Its argument is the command's inbox id."""


class _WatchedCore(Core):
    def __init__(self, state: State, faults: Faults | None) -> None:
        super().__init__(state, inbox.new_id, bounds=Bounds(), faults=faults)
        self.changes = Changes(state)

    def emit(self, event: Event) -> None:
        event.at = self.now
        self.changes.notice(event)
        Core.emit(self, event)


class Term:
    """Any error ends it. Its state may then be ahead of the log, and must be dropped."""

    def __init__(
        self,
        link: Link,
        term: str,
        state: State,
        head: Head,
        faulty: Container[str] = (),
        faults: Faults | None = None,
    ) -> None:
        """`faulty` are the inbox ids of commands to refuse untried."""
        self._faulty = faulty
        self._link = link
        self._term = term
        self._head = head
        self._cursor = head.cursor
        self._rejected_at = state.seq
        self._answers: list[tuple[str, Answer]] = []
        self._passes_before = 0
        self._trimming = head.seq > 0  # more records may be stored than `keep_jobs`
        self._told_of_damage = False
        self._wire = link.wire()
        self.core = _WatchedCore(state, faults)
        self._desk = DemandDesk(self.core)
        self._offers = Offers(self.core, term)
        self._enqueues = self._present = 0
        self._letters: list[inbox.Letter] = []
        # On the connection that commits, so that commands which a failover has undone end the term.
        self._wire.send(inbox.read_command(head.cursor, COMMANDS_PER_BATCH, None), ("TIME",))
        self._take_mail(self._wire.receive(), self._wire.receive())
        self._liveness = Liveness(link, self._present)
        self._retry_at = self._present + RETRY_FAULTS_MS

    def close(self) -> None:
        self._wire.close()

    def open_with(self, command: c.Command) -> Answer | None:
        """Handle a command ahead of the inbox, but after the starts that an earlier offer has made."""
        while self._letters and self._link.call("EXISTS", keys.TAKEN):
            takes = [count for count, letter in enumerate(self._letters, 1) if _TAKE.search(letter.body)]
            self._letters, self._drained = self._letters[: max(takes, default=None)], False
            self.step(block=False)
        self.core.move_to(min([self._present, *(letter.at for letter in self._letters[:1])]))
        return self.core.handle(command)

    def step(self, *, block: bool = True) -> None:
        core, self._passes_before = self.core, self.core.passes
        config = core.state.config
        try:
            caught_up = self._decide()
        except (FaultyCommandError, FaultyPassError):
            raise
        except Exception as error:
            if core.faults.halted:
                raise  # there is nothing more to leave out
            raise FaultyPassError(None) from error
        if self._desk.questions:
            self._answers += self._desk.answers(self._present)
        idle = caught_up and not core.pending
        self._exchange((1 if self._trimming else self._wait_ms()) if block and idle else None, caught_up)
        self._liveness.check(core.state, self._present)
        if core.faults:
            self._link.call("SET", keys.FAULT, core.faults.describe(), "PX", LEASE_MS)
            # Only after the commit, or a config that meets the fault again would be applied for ever.
            if core.state.config is not config or self._present >= self._retry_at:
                core.forgive()

    def _decide(self) -> bool:
        """Returns whether it has caught up with the inbox and the clock."""
        core = self.core
        caught_up = self._handle_letters() and self._drained
        core.catching_up = not caught_up and self._present - core.now > _LAG_MS
        if caught_up:
            caught_up = self._advance(self._present)
        if core.pending:
            core.schedule()
        return caught_up

    def _take_mail(self, reply: Any, clock: list[bytes]) -> None:
        self._letters = inbox.letters(reply)
        self._drained = len(self._letters) < COMMANDS_PER_BATCH
        self._present = to_ms(clock)

    def _advance(self, to: int) -> bool:
        """Fire the timers due by then, after a pass if that may beat them. False if the batch is full."""
        core = self.core
        while (due := core.next_timer) is not None and due <= to:
            if len(core.events) >= EVENTS_PER_BATCH or core.passes - self._passes_before >= _PASSES_PER_BATCH:
                return False
            if due > core.now and core.pass_might_beat(due):
                core.catching_up = self._present - core.now > _LAG_MS
                core.schedule()
                if core.busy:
                    return False
            if (due := core.next_timer) is not None and due <= to:
                core.move_to(due)
                core.fire_timers()
        core.move_to(to)
        return True

    def _handle_letters(self) -> bool:
        """A command's time is its inbox id, so a leader that stalled still sees what came in time."""
        core, came_at = self.core, None
        for letter in self._letters:
            if len(core.events) >= EVENTS_PER_BATCH:
                return False
            if letter.at != came_at:
                came_at = letter.at
                core.catching_up = self._present - came_at > _LAG_MS
                at = min(came_at, self._present)
                if not self._advance(at - 1):
                    return False
                core.move_to(at)
            self._handle(letter)
            self._cursor = letter.id
        return True

    def _handle(self, letter: inbox.Letter) -> None:
        core = self.core
        try:
            command = decode_command(letter.body)
        except InputError as error:
            refuse(core, None, "malformed", str(error))
            return
        if type(command) is c.Enqueue and command.limit_source is None:
            limit_sources.complete(self._link, core.state, command)
        elif type(command) is c.Explain and command.demand:
            self._desk.ask(command.id, self._present)
            return
        explanation = None
        try:
            if letter.id in self._faulty:
                answer: Answer | None = refuse(core, command, "internal_error", _FAULTY)
            else:
                answer = core.handle(command)
                if type(command) is c.Explain and (job := core.state.jobs.get(command.job)):
                    explanation = core.explain(job)
        except FaultyPassError:
            raise  # a question has only led to it
        except Exception as error:
            raise FaultyCommandError(letter.id) from error
        if type(command) is c.Enqueue:
            self._enqueues += 1
            if answer:
                self._rejected_at = answer.seq
            elif core.events and type(last := core.events[-1]) is JobEnqueued and last.command == command.id:
                self._offers.last_enqueue = last, letter.body, core.state.config
            if command.vacancy:
                self._note_take(command.job, command.vacancy[1], command)
        elif type(command) is c.Finish and command.next:
            self._note_take(*command.next)
        if isinstance(command, c.Request) and command.reply:
            # `submit` looks for its rejection up to this seq, and that of format 1 fails at a newer event.
            seq = self._rejected_at if type(command) is c.Explain and not explanation else core.state.seq
            self._answers.append((command.id, answer or Answer(seq, explanation=explanation)))

    def _note_take(self, job_id: str, token: str, enqueue: c.Enqueue | None = None) -> None:
        self._offers.note_take(job_id, token, enqueue)
        if (events := self.core.events) and type(last := events[-1]) is JobAdmitted and last.token == token:
            self.core.changes.spare_signal(job_id)

    def _wait_ms(self) -> int:
        wake = self.core.next_wake
        return CHECK_EVERY_MS if wake is None else max(1, min(CHECK_EVERY_MS, wake - self._present))

    def _gathering_s(self) -> float:
        """Only while no room lies idle for it, or so little that the pool does not feel it."""
        enqueues, self._enqueues = self._enqueues, 0
        running = self.core.state.root.running
        return self._offers.gather_s or (enqueues > 1) * min(_GATHER_S, running * _GATHER_S_PER_RUN)

    def _exchange(self, wait_ms: int | None, caught_up: bool) -> None:
        """Commit, and read the next commands, in one round trip."""
        core, wire = self.core, self._wire
        events = core.take_events()
        commit = Commit(self._term, self._head, self._cursor, events)
        if events:
            commit.add_changes(core.changes)
            for amendment in core.changes.amendments:
                commit.add_amendment(RQ_KEY_PREFIX, amendment)
            core.changes = Changes(core.state)
        if self._trimming:
            commit.trim_records(core.changes.keep_jobs)
        while self._answers:
            commit.add_answer(*self._answers.pop())
        self._offers.update(commit, events, self._cursor, caught_up=caught_up)
        command, head = commit.seal()
        read = (inbox.read_command(self._cursor, COMMANDS_PER_BATCH, wait_ms), ("TIME",))
        pause_s = min(self._gathering_s(), (wait_ms or 0) / 1000)
        wire.send(command, *(() if pause_s else read), scripts=[COMMIT])
        if (result := wire.receive().decode()) not in ("ok", "trimming", "damaged"):
            if result.startswith("type "):
                raise UnavailableError(
                    f"the key {result[5:]} holds something else than admitq wrote; delete it"
                )
            raise DeposedError("another scheduler leads" if result == "deposed" else "the log has moved")
        self._head, self._trimming = head, result == "trimming"
        if result == "damaged" and not self._told_of_damage:
            self._told_of_damage = True
            logger.error("some ended jobs get no record: %s", DAMAGED)
        if pause_s:
            time.sleep(pause_s)
            wire.send(*read)
        # An idle Redis looks at its timeouts only ten times a second, or when any command wakes it.
        if wait_ms is not None and wait_ms < CHECK_EVERY_MS and not wire.readable((wait_ms + 1) / 1000):
            self._link.call("PING")
        self._take_mail(wire.receive(), wire.receive())
