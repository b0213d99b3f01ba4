"""A seeded pool whose batches are committed to a real Redis, with no processes."""

import admitq
from admitq.client.status import status_of
from admitq.events.changes import Changes
from admitq.events.store import lease
from admitq.events.store.commit import COMMIT, Commit, read_head
from admitq.events.store.connection import connect
from admitq.events.store.link import Link
from admitq.scheduler import retention
from admitq.scheduler.core import Core
from support.random_pools import RandomPool, new_core

EPOCH = 1_800_000_000_000


class _Watched(Core):
    def emit(self, event):
        self.changes.notice(event)
        super().emit(event)


class Story(RandomPool):
    def __init__(self, url, folder, seed=3):
        core = new_core(_Watched)
        core.changes = Changes(core.state)
        core.move_to(EPOCH)
        super().__init__(seed, [core])
        self._features |= {"mishaps"}
        self.link = Link(connect(url))
        self.link.call("FLUSHALL")
        self.folder = folder
        self.client = admitq.Client(url, archive=folder)
        self.statuses = {}
        self._steps = self.steps(10**6)

    def _config(self):
        config = super()._config()
        config["pool"] |= {"keep_events": 100, "snapshot_every": 100}
        return config

    def play(self, events):
        core, goal = self.cores[0], self.state.seq + events
        while self.state.seq < goal:
            head = read_head(self.link)
            next(self._steps)
            if batch := self.log[head.seq :]:
                assert lease.acquire(self.link, "story", "story")
                commit = Commit("story", head, head.cursor, batch)
                commit.add_changes(core.changes)
                core.changes = Changes(core.state)
                assert self.link.batch([commit.seal()[0]], [COMMIT]) == [b"ok"]
                self.statuses[self.state.seq] = status_of(self.state)

    def rounds(self, count):
        for _ in range(count):
            self.play(120)
            retention.keep(self.link, self.folder)
        return self
