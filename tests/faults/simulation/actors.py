"""The real projector, upkeep and agent, each taking one step when the simulation says so."""

from contextlib import suppress
from types import SimpleNamespace

from faults.simulation.network import Crash, FaultyLink

from admitq.events.config_parser import parse_node
from admitq.events.errors import InputError, UnavailableError
from admitq.scheduler.projector import Projector
from admitq.workers.node.agent import Agent
from admitq.workers.node.pool_connection import NodeOptions
from admitq.workers.upkeep.adoption import sweep
from admitq.workers.upkeep.chores import Chores
from admitq.workers.upkeep.crosscheck import crosscheck
from admitq.workers.upkeep.postponed import REGISTRIES, Newcomers, cancel_ghosts


class Actor:
    """A process that can be frozen, and that is started again some time after it dies."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.link = FaultyLink(world)
        self.busy = self.alive = False
        self.asleep_until = 0

    def step(self):
        if self.busy or self.world.now < self.asleep_until:
            return
        self.busy = True
        try:
            if not self.alive:
                self.start()
                self.alive = True
            self.work()
        except Crash:
            self.crash()
        except InputError as error:
            # Two late heartbeats of a dead worker cannot be told from a live worker of that name.
            if "already running" not in str(error) or self.world.seen["late request"] < 2:
                raise
            self.crash()
        self.busy = False

    def start(self):
        pass

    def crash(self):
        self.world.note(self.name, "dies")
        self.alive = False
        self.asleep_until = self.world.now + self.world.chance.choice([0, 300, 2000])


class Scheduler(Actor):
    def start(self):
        self.projector = Projector(self.link, self.name, self.world.first_config)

    def work(self):
        self.projector.step(block=False)
        if self.projector.term is None:
            self.asleep_until = self.world.now + 500


class Upkeep(Actor):
    """It runs whoever leads, as that of a deposed leader may."""

    def start(self):
        self._strays, self._chores = {}, Chores(self.link)
        self._newcomers = [Newcomers(self.link, table) for table in REGISTRIES]

    def work(self):
        chance, queues = self.world.chance, dict.fromkeys(self.world.queues, True)
        with suppress(UnavailableError):
            list(self._chores.in_turn())
            if chance.random() < 0.5:
                list(sweep(self.link, queues, self._strays))
            if chance.random() < 0.15:
                list(crosscheck(self.link, queues, self._strays))
                for newcomers in self._newcomers:
                    list(newcomers.visit(queues))
                list(cancel_ghosts(self.link, queues))
        self.asleep_until = self.world.now + chance.choice([100, 500, 1000])


class Selector(dict):
    """Its descriptors are the simulated wires and pipes themselves."""

    def register(self, descriptor, _events, data):
        self[descriptor] = SimpleNamespace(fd=descriptor, data=data)
        return self[descriptor]

    def unregister(self, descriptor):
        del self[descriptor]


class Absence:
    """Instead of a node's entry among RQ's workers."""

    def __init__(self, link, *_, **__):
        self.wire = link.wire()

    def __getattr__(self, _name):
        return lambda *_, **__: False


class Node(Actor):
    def __init__(self, world, name, resources, at_once, health_check=None, **kind):
        super().__init__(world, name)
        self.resources = resources
        self.processes = []
        spec = parse_node({"resources": resources, **kind}, name)
        self._options = NodeOptions(
            name=name, spec=spec, address=name, processes=at_once, health_check=health_check
        )

    def start(self):
        self.agent = Agent(self.link, self._options, self)  # in place of the function that serves jobs

    def step(self):
        self.processes = [process for process in self.processes if not process.dead]
        for process in self.processes.copy():
            process.step()
        if self.alive:
            self.agent.reconciler._mailbox.wire.unblock()
        super().step()

    def work(self):
        agent, selector = self.agent, self.agent._selector
        for key in [key for key in selector.values() if key.fd.readable()]:
            if selector.get(key.fd) is key:
                key.data()
        if agent._work() is None:
            agent._connection.leave()
            self.crash()

    def interrupt(self):
        if self.alive:
            self.agent._on_signal()

    def crash(self):
        super().crash()
        for process in self.processes:
            process.close()
