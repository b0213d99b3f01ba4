"""What the scheduler leaves out after a fault in admitq itself, so that the rest of the pool goes on."""

from admitq.events.state import Job, Shape

_MOST_SHAPES = 16  # each costs a reload, and more than this means that the fault is not theirs


class FaultyPassError(Exception):
    """A pass or a timer has hit a fault, perhaps halfway through a change. The state must be dropped."""

    def __init__(self, job: Job | None) -> None:
        super().__init__(f"a fault over job {job.id}" if job else "a fault that no one job explains")
        self.job = job


class Faults:
    """It names shapes by their keys, and so outlasts the state."""

    def __init__(self) -> None:
        self.skipped: dict[tuple[object, ...], str] = {}  # each with the job that hit the fault
        self.halted = False  # commands alone: no pass and no timer

    def __bool__(self) -> bool:
        return self.halted or bool(self.skipped)

    def note(self, job: Job | None) -> None:
        if job is None or self.skips(job.shape) or len(self.skipped) >= _MOST_SHAPES:
            self.halted = True
        else:
            self.skipped[job.shape.queue.name, job.shape.key] = job.id

    def clear(self) -> None:
        self.skipped, self.halted = {}, False

    def skips(self, shape: Shape) -> bool:
        return bool(self.skipped) and (shape.queue.name, shape.key) in self.skipped

    def describe(self) -> str:
        effect = "starts no job" if self.halted else f"skips jobs like {', '.join(self.skipped.values())}"
        return (
            f"the scheduler {effect}, after a fault in admitq; it tries again each minute and with each "
            "new config. Please report it, with the traceback in the scheduler's output"
        )
