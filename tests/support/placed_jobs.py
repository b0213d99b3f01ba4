"""A job that notes what it was granted, and then runs until its folder has a file `gate`."""

import os

from admitq import current_grant
from support.node_jobs import note, wait_for_file


def stay(folder):
    grant = current_grant()
    flavor = getattr(grant, "flavor", "unknown")  # to the last release
    note(
        folder, "runs", flavor=flavor, members=grant.members, nodes=grant.nodes, world=os.getenv("WORLD_SIZE")
    )
    wait_for_file(folder / "gate")
    return grant.members
