"""The scheduler process: stand by with a warm copy of the state, and lead when the lease is free."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from admitq.events import views
from admitq.events.commands import Apply
from admitq.events.errors import InputError, LogError, UnavailableError
from admitq.events.store import inbox, lease
from admitq.events.store.commit import read_head
from admitq.events.store.comparison import upgrade_views
from admitq.events.store.link import Link
from admitq.events.store.replica import Replica
from admitq.scheduler.overtime import Overtime
from admitq.scheduler.policy.faults import Faults, FaultyPassError
from admitq.scheduler.term import DeposedError, FaultyCommandError, Term

logger = logging.getLogger("admitq.scheduler")

_STANDBY_POLL_S = 0.2
_RECONNECT_S = 0.2


class Projector:
    def __init__(self, link: Link, name: str, config: object | None = None) -> None:
        """`config` is a config file's content, to apply unless a scheduler has started with it before."""
        self._link = link
        self._name = name
        self._config = config
        self._config_sent = config is None
        self._token = ""
        self._replica: Replica | None = None
        self._said = ""
        self._log_error: str | None = None
        self._faulty: set[str] = set()
        self._faults = Faults()
        self.term: Term | None = None
        self.leading = threading.Event()

    def run(self, stop: threading.Event, pulse: Callable[[bool], None] | None = None) -> None:
        """`pulse` is told after each step whether Redis answered."""
        overtime, over = Overtime(self._link, lambda: self._token), threading.Event()
        threading.Thread(target=overtime.run, args=(over,), name="overtime", daemon=True).start()
        try:
            while not stop.is_set():
                connected = self.step()
                overtime.steps += 1
                if pulse:
                    pulse(connected)
                if not connected:
                    stop.wait(_RECONNECT_S)
        finally:
            over.set()
            self._step_down()
            with suppress(UnavailableError):
                lease.resign(self._link, self._token)

    def step(self, *, block: bool = True) -> bool:
        """One batch as the leader, or one look at the lease as a standby. False if Redis is away."""
        try:
            if self.term is None:
                self._stand_by(block)
            else:
                self.term.step(block=block)
        except (DeposedError, UnavailableError) as error:
            self._say(logging.WARNING, f"{error}; reloading from the log")
            self._step_down()
            return isinstance(error, DeposedError)
        except FaultyCommandError as error:
            # Every standby would die of the same command. It may have half changed the state, so reload.
            logger.exception("refusing the command with inbox id %s", error)
            self._faulty.add(error.args[0])
            self._step_down()
        except FaultyPassError as error:
            self._faults.note(error.job)
            logger.exception("%s", self._faults.describe())
            self._step_down()
        except LogError as error:
            # A failover in mid-read looks like damage, but a second read does not find it again.
            if str(error) == self._log_error:
                raise
            self._log_error = str(error)
            self._step_down()
        else:
            self._log_error = None
        return True

    def _step_down(self) -> None:
        self.leading.clear()
        if self.term is not None:
            self.term.close()
        self.term = self._replica = None

    def _stand_by(self, block: bool) -> None:
        link = self._link
        if self._replica is None:
            self._replica = Replica(link)
        self._replica.catch_up(read_head(link).seq)
        token = lease.new_term(self._name)
        if lease.acquire(link, token, self._token):
            self._token = token
            self._lead(self._replica)
            return
        if not self._config_sent:
            inbox.send(link, self._startup())
            self._config_sent = True
        self._say(logging.INFO, f"standing by; {lease.leader(link)} leads")
        if block:
            time.sleep(_STANDBY_POLL_S)

    def _lead(self, replica: Replica) -> None:
        head = read_head(self._link)
        state = replica.catch_up(head.seq)
        self._replica = None
        if head.views != views.VERSION:
            logger.info("rewriting the views, which are of version %d", head.views)
            head = upgrade_views(self._link, self._token, state, head)
        self.term = Term(self._link, self._token, state, head, self._faulty, self._faults)
        # Ahead of the inbox, so that no job that is already there starts without its limits.
        due = self._config is not None and (not self._config_sent or not state.seq)
        if due and (refused := self.term.open_with(self._startup())) is not None:
            raise InputError(f"the config is refused: {refused.message}")
        self.term.step(block=False)
        self._config_sent = True
        self._say(logging.INFO, f"leading from event {head.seq}")
        self.leading.set()

    def _startup(self) -> Apply:
        return Apply(id=inbox.new_id(), actor=inbox.current_actor(), config=self._config, at_startup=True)

    def _say(self, level: int, message: str) -> None:
        if message != self._said:
            self._said = message
            logger.log(level, "%s", message)
