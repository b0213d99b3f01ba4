"""`demo`: three teams share two nodes. The pool is real, and all that is shown is read from it."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer
from rich.live import Live
from rich.text import Text

from admitq.cli.output import console, text
from admitq.client import Client
from admitq.client.status import Status
from admitq.local.children import note_stop_signals
from admitq.local.demo_job import train
from admitq.local.pool import Pool, private_pool, wait_until
from admitq.local.server import IMITATION_NOTE, server_program

_QUOTAS = {"search": 2, "speech": 2, "vision": 8}
_NODES = {"node-a": {"gpu": 6}, "node-b": {"gpu": 6}}
_READING_S = 2.0
_FRAME_S = 0.1


def _use_against_quota(status: Status) -> Text:
    lines = Text()
    for team, queue in status.queues.items():
        used, quota, borrowed = (
            int(part.get("gpu", 0)) for part in (queue.used, queue.quota, queue.borrowed)
        )
        own = used - borrowed
        bar = Text.assemble(("#" * own, "green"), ("+" * borrowed, "yellow"), ("." * (quota - own), "dim"))
        bar.align("left", int(status.capacity["gpu"]))
        notes = [f"{borrowed} borrowed"] * bool(borrowed) + [f"{queue.waiting} waiting"] * bool(queue.waiting)
        lines += Text.assemble(
            f"   {team}  ", bar, ", ".join([f"  uses {used} of quota {quota}", *notes]), "\n"
        )
    return lines


class _Show:
    def __init__(self, pool: Pool, gates: Path, check_signals: Callable[[], None]) -> None:
        self._pool = pool
        self._gates = gates
        self._check_signals = check_signals
        self._screen = console()
        self._steps = 0

    def submit(self, team: str, job: str, gpus: int, members: int = 1) -> None:
        view = self._pool.queue(team).options(resources={"gpu": gpus}, members=members)
        view.enqueue(train, str(self._gates / team), job_id=job)

    def finish(self, *teams: str) -> None:
        for team in teams:
            (self._gates / team).touch()

    def watch(self, caption: str, **gpus: int) -> None:
        """Draw the pool until the teams run jobs on that many GPUs. The last frame stays."""
        self._steps += 1
        self._screen.print(text(f"{self._steps}. {caption}", "bold"))
        client, on_terminal = self._pool.client, self._screen.is_terminal
        read_by = time.monotonic() + (_READING_S if on_terminal else 0)
        live = Live(console=self._screen, auto_refresh=False, transient=True)

        def reached() -> bool:
            self._check_signals()
            time.sleep(_FRAME_S)
            status = client.status()
            live.update(_use_against_quota(status), refresh=on_terminal)
            used = {team: queue.used["gpu"] for team, queue in status.queues.items() if queue.used}
            started = all(job.started_at for job in client.jobs(state="running"))
            return used == gpus and started and time.monotonic() >= read_by

        if on_terminal:
            live.start()
        try:
            wait_until(self._pool, reached, f"step {self._steps} of the demo")
        finally:
            live.stop()
        self._screen.print(_use_against_quota(client.status()))


def _play(show: _Show) -> None:
    for number in range(1, 13):
        show.submit("search", f"index-{number}", gpus=1)
    show.watch("Borrowing: search sends 12 one-GPU jobs, and idle quota is lent to it.", search=12)
    show.submit("speech", "transcribe", gpus=2)
    show.watch("A reclaim: speech wants its 2 GPUs, so search's jobs make way.", search=10, speech=2)
    show.submit("vision", "pretrain", gpus=4, members=2)
    show.watch("A gang: vision's job starts with 4 GPUs on each node at once.", search=2, speech=2, vision=8)
    show.finish("vision")
    show.watch("The gang ends, and the evicted jobs run again.", search=10, speech=2)
    show.finish("speech", "search")
    show.watch("The rest finish.")


def _details(event: dict[str, Any]) -> str:
    if places := event.get("places"):
        return "on " + " and ".join(place["node"] for place in places)
    if victims := event.get("victims"):
        return f"a {event['kind']} on the room of {len(victims)} jobs"
    return f"{event['reason']} for {event['by']}" if event.get("by") else event.get("outcome", "")


def _audit(client: Client) -> bool:
    screen, events = console(), list(client.log())
    victim = next(event["job"] for event in events if event.get("by") == "transcribe")
    screen.print(
        text(f"Every decision is in the log. These are the events of {victim} and the gang:", "bold")
    )
    for event in events:
        if event.get("job") in (victim, "pretrain"):
            screen.print(
                text(f"{event['seq']:>6}  {event['type']:<18}  {event['job']}  {_details(event)}".rstrip())
            )
    counts = Counter(
        event["outcome"] if event["type"] == "job_released" else event["type"] for event in events
    )
    screen.print(f"\n{counts['finished']} jobs finished, after {counts['job_evicted']} evictions.")
    found = client.verify()
    for finding in found.findings:
        screen.print(text(f"verify failed: {finding.message}", "red"))
    if found.ok:
        screen.print(f"[green]verify passed[/]: a replay of all {found.seq} events agrees with the pool.")
        screen.print("For a pool of your own, run `admitq up`.")
    return found.ok


def demo() -> None:
    """Run a short workload on a private pool: borrowing, a reclaim and a gang."""
    signals, screen = note_stop_signals(), console()

    def check_signals() -> None:
        if signals:
            raise typer.Exit(128 + signals[0])

    if server_program() is None:
        screen.print(text(IMITATION_NOTE, "yellow"))
    screen.print("Three teams share two nodes with 6 pretend GPUs each.")
    screen.print(
        "In the bars, [green]#[/] is quota in use, [yellow]+[/] is borrowed, and [dim].[/] is unused quota.\n"
    )
    config = {"queues": {team: {"quota": {"gpu": quota}} for team, quota in _QUOTAS.items()}}
    with (
        tempfile.TemporaryDirectory(prefix="admitq-") as gates,
        private_pool(config, _NODES, meanwhile=check_signals) as pool,
    ):
        _play(_Show(pool, Path(gates), check_signals))
        if not _audit(pool.client):
            raise typer.Exit(1)
