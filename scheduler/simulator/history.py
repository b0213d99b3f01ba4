"""What became of each job and reservation, folded from the events of a run."""

from typing import Literal

from msgspec import Struct

from admitq.events import schema as e
from admitq.events.units import natural

Seconds = int | float
_EVICTIONS = ("preempted", "reclaimed", "operator", "drain")


class RunHistory(Struct, gc=False):
    start: Seconds
    end: Seconds | None
    nodes: list[str]
    evicted_at: Seconds | None = None


class JobHistory(Struct, gc=False):
    state: Literal["waiting", "running", "finished", "failed", "cancelled", "expired", "rejected"]
    runs: list[RunHistory]


class ReservationHistory(Struct, gc=False):
    job: str
    kind: str
    made_at: Seconds
    ended_at: Seconds | None = None
    outcome: Literal["open", "used", "cancelled"] = "open"


class History:
    def __init__(self, job_ids: list[str]) -> None:
        self.jobs = {job_id: JobHistory("waiting", []) for job_id in job_ids}
        self.reservations: list[ReservationHistory] = []
        self._open: dict[str, ReservationHistory] = {}

    def record(self, event: e.Event) -> None:
        if not isinstance(event, e.JobEvent):
            return
        job, at = self.jobs[event.job], natural(event.at)
        match event:
            case e.JobAdmitted():
                self._close(event.job, at, "used")
                job.state = "running"
                job.runs.append(RunHistory(at, None, [place.node for place in event.places]))
            case e.JobReleased():
                job.state, job.runs[-1].end = event.outcome, at
            case e.EvictionRequested() if event.reason in _EVICTIONS:
                job.runs[-1].evicted_at = at
            case e.JobEvicted():
                job.state, job.runs[-1].end = "waiting", at
            case e.JobCancelled():
                if job.state == "running":
                    job.runs[-1].end = at
                job.state = "cancelled"
            case e.JobExpired():
                job.state = "expired"
            case e.JobRejected():
                job.state = "rejected"
            case e.ReservationMade():
                self._close(event.job, at, "used")
                self._open[event.job] = ReservationHistory(event.job, event.kind, at)
                self.reservations.append(self._open[event.job])
            case e.ReservationCancelled():
                self._close(event.job, at, "cancelled")

    def _close(self, owner: str, at: Seconds, outcome: Literal["used", "cancelled"]) -> None:
        if (reservation := self._open.pop(owner, None)) is not None:
            reservation.ended_at, reservation.outcome = at, outcome
