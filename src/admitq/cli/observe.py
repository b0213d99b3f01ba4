"""`limits`, `demand` and `why`: what waits, and why."""

from admitq.cli.flags import ArchiveFolder, JobId, Json, Url
from admitq.cli.output import console, print_json, say
from admitq.cli.tables import limit_table
from admitq.client import Client
from admitq.client.estimates import in_words
from admitq.events.units import format_quantities

_ROWS = 100


def limits(url: Url = None, json: Json = False) -> None:
    """List the keys of named limits that are in use, with their use and backlog."""
    found = Client(url).limits()
    if json:
        print_json(found)
    elif not found:
        say("No key of a named limit is in use.")
    else:
        console().print(limit_table(list(found.items())[:_ROWS]))
        if len(found) > _ROWS:
            say(f"These are the busiest {_ROWS} of {len(found):,}; --json has all.")


def demand(url: Url = None, json: Json = False) -> None:
    """Say what more workers would start, and which nodes are idle. It is the signal for an autoscaler."""
    found = Client(url).demand()
    if json:
        print_json(found)
        return
    jobs = f"{'at least ' * (not found.complete)}{found.jobs:,} job{'s' * (found.jobs != 1)}"
    say(f"Wanted: {format_quantities(found.wanted) or 'nothing'}, for {jobs}.")
    if found.agentless:
        say(f"Wanted by admit(), of the config's nodes: {format_quantities(found.agentless)}.")
    say(f"Idle nodes: {', '.join(found.idle_nodes) or 'none'}.")


def why(job: JobId, archive: ArchiveFolder = None, url: Url = None, json: Json = False) -> None:
    """Say why a job waits and what would let it start, or how it ended."""
    found = Client(url, archive=archive).why(job)
    if json:
        print_json(found)
    else:
        say(f"Job {found.job} is {found.state} ({found.reason}). {in_words(found)}")
