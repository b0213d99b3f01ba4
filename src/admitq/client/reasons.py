"""`why` for an array, and for a job that waits by `--after` or `--after-any`."""

from collections.abc import Callable
from contextlib import suppress

from admitq.client.arrays import array_info, count_states, format_counts, jobs_in, states_in
from admitq.events.answers import Explanation
from admitq.events.errors import InputError
from admitq.events.store import keys
from admitq.events.store.link import Link
from admitq.workers.after import ENDED, GONE, Array, Wait, is_met

_SHOWN = 5
_NOT_STARTED = ("waiting", "scheduled", "deferred")


def explain_array(link: Link, array_id: str, array: Array, why: Callable[[str], Explanation]) -> Explanation:
    """Its counts, why its next job waits, and how its first failure came."""
    states = states_in(link, array_id, array.indexes)
    info = array_info(link, array_id, array, states)
    bound = f", at most {array.at_once:,} at a time" if array.at_once else ""
    found = Explanation(
        job=array_id,
        queue=info.queue,
        state="waiting" if info.state in _NOT_STARTED else info.state,
        reason=info.state,
        message=f"It is an array of {_counted(len(states))}{bound}: {format_counts(info.counts)}.",
    )
    for job in jobs_in(states, _NOT_STARTED)[:1]:
        with suppress(InputError):
            if (first := why(job)).state == "waiting":
                found.reason, found.by, found.expected_at = first.reason, first.by, first.expected_at
                found.message += f" Next is index {_index(job)}. {first.message}"
    if failed := jobs_in(states, ["failed"]):
        found.message += f" `admitq retry {array_id}` runs the failed ones again: {_indexes(failed)}."
        with suppress(InputError):
            found.message += f" Of index {_index(failed[0])}: {why(failed[0]).message}"
    return found


def explain_wait(link: Link, wait: Wait) -> str:
    """What has gone wrong comes first."""
    seen = {job.decode() for job in link.call("SMEMBERS", keys.succeeded(wait.id))}
    stuck, coming = list[str](), list[str]()
    for table, must_succeed in ((wait.after, True), (wait.after_any, False)):
        for other, indexes in table.items():
            states = states_in(link, other, indexes) if indexes or other not in seen else {}
            states |= dict.fromkeys(seen & states.keys(), "finished")
            unmet = {job: it for job, it in states.items() if not is_met(it, must_succeed=must_succeed)}
            subject = f"{'array' if indexes else 'job'} {other} to {'succeed' if must_succeed else 'end'}"
            if ended := jobs_in(unmet, ENDED):
                stuck.append(f"It waits for {subject}, but {_mishap(other, ended, unmet)}.")
            elif unmet:
                now = format_counts(count_states(states.values())) if indexes else unmet[other]
                coming.append(f"It waits for {subject} ({now}).")
    sentences = [*stuck, *coming][:_SHOWN] or ["The jobs that it waits for have just ended."]
    if (more := len(stuck) + len(coming) - _SHOWN) > 0:
        sentences.append(f"It waits for {more:,} more.")
    if stuck:
        sentences.append(f"To give up, run `admitq cancel {wait.id}`.")
    return " ".join(sentences)


def _mishap(other: str, ended: list[str], states: dict[str, str]) -> str:
    state = states[ended[0]]
    alike = [job for job in ended if states[job] == state]
    who = "that job" if alike == [other] else _indexes(alike)
    if state == GONE:
        return f"nothing is left of {who} to say how it ended"
    if state == "failed":
        return f"{who} failed. It starts once `admitq retry {other}` has succeeded"
    which = other if alike == [other] else f"--array {other} --state cancelled"
    return f"someone cancelled {who}. It starts once `admitq retry {which}` has succeeded"


def _counted(count: int) -> str:
    return f"{count:,} job{'s' * (count != 1)}"


def _index(job_id: str) -> str:
    return job_id.rpartition("_")[2]


def _indexes(jobs: list[str]) -> str:
    more = f" and {len(jobs) - _SHOWN:,} more" * (len(jobs) > _SHOWN)
    return f"index{'es' * (len(jobs) > 1)} {', '.join(map(_index, jobs[:_SHOWN]))}{more}"
