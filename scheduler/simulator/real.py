"""What a history says really happened, in the form of a run, so that it is measured as the runs are."""

from msgspec.structs import replace

from admitq.events.units import natural
from admitq.scheduler.simulator.result import JobHistory, Result, RunHistory, Use
from admitq.scheduler.simulator.scenario import SimulatedJob


def _history(job: SimulatedJob) -> JobHistory:
    runs = [RunHistory(natural(run.start), natural(run.end), []) for run in job.real]
    last = job.real[-1].outcome if job.real else None
    if last == "ended":
        overran = job.time_limit is not None and (job.runs_for or 0) > job.time_limit
        return JobHistory("failed" if job.fails or overran else "finished", runs)
    if job.cancel_at is not None:
        return JobHistory("cancelled", runs)
    return JobHistory("running" if last == "cut" else "waiting", runs)


def real_result(runs: list[Result]) -> Result | None:
    """Use is a share of the nodes that the runs have, and is left out if theirs differ."""
    first, scenario = runs[0], runs[0].scenario
    if not any(job.real for job in scenario.jobs):
        return None
    # In a pool's log a job with no run has not started. Elsewhere its wait is not known.
    jobs = [job for job in scenario.jobs if job.real or scenario.recorded]
    real = Result(replace(scenario, jobs=jobs))
    real.moved = first.moved
    real.capacity = first.capacity if all(run.capacity == first.capacity for run in runs) else []
    for job in jobs:
        real.history.jobs[job.id] = _history(job)
        queue, resources = real.moved.get(job.id, job.queue), job.options.resources or {}
        for run in job.real:
            members, lost = run.members or job.options.members, run.outcome == "evicted"
            real.uses.append(Use(queue, resources, members, run.start, run.end, lost, user=job.user))
            real.end = max(real.end, run.end)
    return real
