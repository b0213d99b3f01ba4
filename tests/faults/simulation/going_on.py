"""A stand-in job process that also goes on from job to job by itself, through the real `onward`."""

from collections import deque

from faults.simulation.callbacks import CallingProcess

from admitq.workers.process import onward
from admitq.workers.process.protocol import Report


class OnwardProcess(CallingProcess):
    def __init__(self, node, others):
        super().__init__(node, others)
        self.ahead, self._unread, self._reports = deque(), deque(), deque()
        self.is_brief = self.is_pinned = self.channel.has_more = False
        self.channel.readable = lambda: bool(self._reports)
        self._began = 0

    def give(self, task):
        while self._unread:  # they were recalled
            self._begin_next()
        assert self._work is None, "a process has gone on to a job that was recalled"
        self._began = self._world.now
        super().give(task)

    def give_ahead(self, tasks):
        self.ahead += tasks
        self._unread += tasks

    def receive(self):
        return self._reports.popleft() if self._reports else None

    def step(self):
        """The agent may take its own step between a report and the next start, or be several jobs behind."""
        while True:
            while self._unread and self._work is None and not (self.dead or self._busy):
                self._begin_next()
            super().step()
            if self._report is None:
                return
            report, self._report = self._report, None
            self._reports.append(report)
            self._unread.extendleft([report.next] if report.next else [])
            if not self._unread or self._world.flood.pauses():
                return

    def _begin_next(self):
        task, known = self._unread.popleft(), self.task
        if onward.may_start(task, self.board):
            self._world.seen["taken by a process" if task.stem else "sent ahead"] += 1
            self._began = self._world.now
            super().give(task)
            self.board.run = task.grant.seq
            self.task = known  # that is the agent's to change
        else:
            self._world.seen["unstarted"] += 1
            self._reports.append(Report("unstarted", next=task))

    def _end(self, work):
        if report := super()._end(work):
            took_s = max(0, work.ends_at - self._began) / 1000
            self._work, self.board.spared = None, True
            onward.conclude(self.node.link, self.node.name, work.task, report, self.board, took_s)
        return report
