"""The replayed job, which records its own start and end, and a judge that reads nothing but those records.

The records go to one Redis list, so their order is the true one, whatever the hosts' clocks say.
"""

import json
import time
from collections import Counter

from rq import get_current_job

from admitq import Requeue, current_grant


def occupy(key, gpus, seconds):
    job, grant = get_current_job(), current_grant()
    run = {"job": job.id, "team": job.origin, "node": grant.node, "gpus": gpus}
    job.connection.rpush(key, json.dumps(run | {"mark": "start"}))
    until = time.monotonic() + seconds
    while not grant.stopping and (left := until - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
    finished = time.monotonic() >= until
    job.connection.rpush(key, json.dumps(run | {"mark": "finish" if finished else "evict"}))
    if not finished:
        raise Requeue


def judge(records, job_ids, status):
    """The lines of a report, and the faults. `status` supplies only the limits."""
    marks, used, peak = Counter(), Counter(), Counter()
    for record in map(json.loads, records):
        marks[record["job"], record["mark"]] += 1
        for holder in (("node", record["node"]), ("team", record["team"])):
            used[holder] += record["gpus"] if record["mark"] == "start" else -record["gpus"]
            peak[holder] = max(peak[holder], round(used[holder], 3))

    once = sum(marks[job, "finish"] == 1 for job in job_ids)
    starts, evictions = (sum(marks[job, mark] for job in job_ids) for mark in ("start", "evict"))
    lines = [f"{once} of {len(job_ids)} jobs finished once, in {starts} starts with {evictions} evictions"]
    faults = [
        f"job {job} started {marks[job, 'start']} times and finished {marks[job, 'finish']} times"
        for job in job_ids
        if marks[job, "finish"] != 1 or marks[job, "start"] != 1 + marks[job, "evict"]
    ]
    for (kind, name), most in sorted(peak.items()):
        if kind == "node":
            limit = status.nodes[name].resources["gpu"] if name in status.nodes else None
            lines.append(f"node {name}: at most {most:g} GPUs of {limit}")
        else:
            queue = status.queues[name]
            limit, quota = queue.max.get("gpu"), queue.quota.get("gpu", 0)
            borrowed = f", so it borrowed {most - quota:g}" if most > quota else ""
            lines.append(f"team {name}: at most {most:g} GPUs, with quota {quota} and max {limit}{borrowed}")
        if limit is not None and most > limit:
            faults.append(f"{kind} {name} held {most:g} GPUs, above its limit of {limit}")
    return lines, faults
