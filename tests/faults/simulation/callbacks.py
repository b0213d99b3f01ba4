"""A stand-in job process that also calls the failure callbacks which the scheduler's failures are owed."""

from types import SimpleNamespace

from faults.simulation.job_process import StandInProcess

from admitq.events.store import keys
from admitq.workers.process.protocol import Report


class CallingProcess(StandInProcess):
    def give(self, task):
        if task.kind != "callback":
            return super().give(task)
        self.task, self._work = task, SimpleNamespace(task=task, ends_at=self._world.now + 100)
        return None

    def _end(self, work):
        task = work.task
        if task.kind != "callback":
            return super()._end(work)
        job, caller = self.node.link.call("HMGET", keys.callback(task.field), "admitq_job", "admitq_caller")
        if caller != task.agent.encode():
            return Report("requeued")
        self.board.spared = True
        self._world.checks.called_back(job.decode(), task)
        return Report("finished")
