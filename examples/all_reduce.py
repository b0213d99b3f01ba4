"""A torch.distributed all-reduce, as a gang across two nodes. It needs torch, and no GPU.

With a scheduler running, start two workers in this folder, on one machine or on two:

    admitq worker --name n1 --resources cpu=1
    admitq worker --name n2 --resources cpu=1
    python all_reduce.py
"""

import os
import sys

from redis import Redis

from admitq import Queue, current_grant


def all_reduce() -> dict[str, object]:
    import torch
    import torch.distributed as dist

    # The rank, the world size and the rendezvous address are in the environment.
    dist.init_process_group("gloo")
    try:
        total = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(total)
    finally:
        dist.destroy_process_group()
    return {"sum": total.item(), "nodes": current_grant().nodes}


if __name__ == "__main__":
    redis = Redis.from_url(os.environ.get("ADMITQ_URL", "redis://localhost:6379/0"))
    job = Queue(connection=redis).options(members=2, resources={"cpu": 1}).enqueue("all_reduce.all_reduce")
    result = job.latest_result(timeout=120)
    if result is None or result.exc_string:
        sys.exit(result.exc_string if result else f"No result yet; see `admitq why {job.id}`.")
    print(result.return_value)
