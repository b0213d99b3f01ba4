"""A workload to simulate. Times are milliseconds here, and seconds in the files that users write."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from admitq.events.closures import parse_gpus
from admitq.events.commands import Command, Drain, Update
from admitq.events.config import NodeConfig
from admitq.events.config_parser import CONFIG_PARTS, named_entries, parse_config, parse_node
from admitq.events.errors import InputError
from admitq.events.names import check_name, parse_table, quoted
from admitq.events.options import OPTION_NAMES, Options, parse_flag, parse_options
from admitq.events.time_limits import Source
from admitq.events.units import parse_duration_ms, parse_integer
from admitq.events.updates import parse_change

MOST_JOBS = 10_000_000
MOST_NODES = 100_000
NEVER_STARTED = "never started in the history"
Row = TypeVar("Row")

_DURATIONS = ("runs_for", "starts_in", "stops_in", "time_limit")
_MOMENTS = ("submit_at", "cancel_at", "started_at")
JOB_FIELDS = ("id", "queue", "user", *OPTION_NAMES, *_DURATIONS, *_MOMENTS, "running_on", "count", "every")
_UPDATE_FIELDS = ("at", "job", "priority", "to_queue", "pause", "resume", "time_limit")
_DRAIN_FIELDS = ("at", "node", "evict", "undo", "keep", "gpu", "closes_at", "reason")
_SETTINGS = ("pool", "queues", "limits")
_MISPLACED = {
    **{
        name: f"goes in its resources, as in resources = {{ {name} = 1 }}"
        for name in ("cpu", "gpu", "memory")
    },
    "until": "is for the whole scenario; move it to the top of the file",
}


class RealRun(Struct, frozen=True, gc=False):
    """What a history says became of a job. No decision reads it."""

    start: int
    end: int
    members: int | None = None  # if they were fewer than it asked for
    outcome: Literal["ended", "evicted", "cut"] = "ended"  # cut by a cancellation, or by the history's end


class SimulatedJob(Struct, frozen=True, kw_only=True, gc=False):
    id: str
    queue: str = "default"
    user: str | None = None
    options: Options
    submit_at: int = 0
    runs_for: int | None = None
    starts_in: int = 0
    stops_in: int = 0
    time_limit: int | None = None
    cancel_at: int | None = None
    running_on: list[str] | None = None  # one node for each member
    started_at: int | None = None
    real: tuple[RealRun, ...] = ()
    # Only a pool's log knows these.
    fails: bool = False
    cause: str | None = None
    limit_source: Source | None = None  # elsewhere a time limit is named, and a job with none is a program
    at_front: bool = False
    agentless: bool = False  # asked for by admit(), so it runs on agentless nodes
    charges: tuple[tuple[int, str, float], ...] = ()  # each with its time since the start, key and cost


class SimulatedNode(Struct, frozen=True):
    name: str
    spec: NodeConfig
    joins_at: int | None = None
    lost_at: int | None = None
    # Only a pool's log knows these.
    leaves_at: int | None = None
    agent: str | None = None  # tells a restarted worker from the one before
    ordered: bool = False


class Change(Struct, frozen=True):
    at: int
    config: dict[str, object]  # as users write it
    whole: bool = False  # else it replaces only the pool settings, queues and limits that it names

    def applied_to(self, before: dict[str, object]) -> dict[str, object]:
        if self.whole:
            return self.config
        pool = {
            key.strip().lower().replace("-", "_"): value
            for config in (before, self.config)
            for key, value in named_entries(config.get("pool"), "pool").items()
        }
        return {"pool": pool} | {
            part: named_entries(before.get(part), part) | named_entries(self.config.get(part), part)
            for part in ("queues", "limits")
        }


class Scenario(Struct, kw_only=True):
    config: dict[str, object]  # `pool`, `queues` and `limits`, as users write them
    nodes: list[SimulatedNode]
    jobs: list[SimulatedJob]
    changes: list[Change] = []
    until: int | None = None
    commands: list[tuple[int, Command]] = []  # what operators did, and when
    recorded: bool = False  # it comes from a pool's log
    needs_nodes: bool = False  # its format cannot say that there are none
    skipped: dict[str, int] = {}  # rows left out of the workload, by cause
    notes: list[str] = []  # what its reader assumed
    warnings: list[str] = []  # what is wrong with the file, to be said before the run


def with_config(scenario: Scenario, raw: object) -> Scenario:
    """The same work under another config, whose nodes, if it has any, replace the workload's."""
    top = parse_table(raw, "the config", CONFIG_PARTS)
    if scenario.recorded:  # as `admitq apply` would: [nodes] are agentless, beside the logged workers
        parse_config(top)
        return replace(scenario, config=top, changes=[])
    nodes = parse_nodes(top.pop("nodes", None))
    parse_config(top)
    return replace(scenario, config=top, nodes=nodes or scenario.nodes)


def parse_moment_ms(value: object, what: str) -> int:
    if isinstance(value, int | float) and value < 0:
        return -parse_duration_ms(-value, what)
    if isinstance(value, str) and value.strip().startswith("-"):
        return -parse_duration_ms(value.strip()[1:], what)
    return parse_duration_ms(value, what)


def check_job_count(count: int) -> None:
    if count > MOST_JOBS:
        raise InputError(f"the workload has more than {MOST_JOBS:,} jobs, which is the limit")


def jobs_of_rows(
    rows: Iterable[tuple[int, Row]], job_of: Callable[[Row], SimulatedJob | str]
) -> tuple[list[SimulatedJob], dict[str, int]]:
    """Each row comes with its line's number, and gives a job or why it is skipped. Those are counted."""
    jobs, skipped = [], Counter[str]()
    for number, row in rows:
        try:
            job = job_of(row)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        if isinstance(job, str):
            skipped[job] += 1
        else:
            jobs.append(job)
            check_job_count(len(jobs))
    return jobs, dict(skipped)


def parse_jobs(raw: object, what: str, before: int = 0) -> list[SimulatedJob]:
    """One entry of `jobs`, which `count` may turn into many."""
    for key, advice in _MISPLACED.items():
        if isinstance(raw, dict) and key in raw:
            raise InputError(f"{what} has the key '{key}', which {advice}")
    table = {key: value for key, value in parse_table(raw, what, JOB_FIELDS).items() if value is not None}
    for key in ("id", "queue", "user"):
        if isinstance(table.get(key), list | dict):
            raise InputError(f"{what}.{key} must be one name, not {quoted(table[key])}")
    if "id" not in table:
        raise InputError(f"{what} has no id")
    name = check_name(str(table["id"]), f"{what}.id")
    try:
        options = _options({key: table[key] for key in OPTION_NAMES if key in table})
        times: dict[str, Any] = {
            key: parse_duration_ms(table[key], key) for key in _DURATIONS if key in table
        }
        times |= {key: parse_moment_ms(table[key], key) for key in _MOMENTS if key in table}
        user = check_name(str(table["user"]), "user") if "user" in table else None
        count = parse_integer(table.get("count", 1), "count", 0, MOST_JOBS)
        every = parse_duration_ms(table.get("every", 0), "every")
        running_on = _running_on(table.get("running_on"), options)
        if "started_at" in times and running_on is None:
            raise InputError("started_at is for a job that is running at 0; give running_on as well")
        if times.get("started_at", 0) > 0:
            raise InputError("it is already running at 0, so its started_at must be 0 or less")
    except InputError as error:
        raise InputError(f"{what} ({name}): {error}") from None
    check_job_count(before + count)
    first = times.pop("submit_at", 0)
    return [
        SimulatedJob(
            id=f"{name}-{copy}" if "count" in table else name,
            queue=str(table.get("queue", "default")),
            user=user,
            options=options,
            submit_at=first + copy * every,
            running_on=running_on,
            **times,
        )
        for copy in range(count)
    ]


def _options(given: dict[str, object]) -> Options:
    """A `min_members` that is out of range is for the scheduler to reject, and spoils no other job."""
    if type(least := given.get("min_members")) is int:
        return replace(parse_options(given | {"min_members": None}), min_members=least)
    return parse_options(given)


def _running_on(value: object, options: Options) -> list[str] | None:
    if value is None:
        return None
    members = options.members
    nodes = [str(name) for name in value] if isinstance(value, list) else [str(value)] * members
    if not (options.min_members or members) <= len(nodes) <= members:
        raise InputError(f"running_on names {len(nodes)} nodes for {members} members")
    return nodes


def parse_nodes(raw: object) -> list[SimulatedNode]:
    nodes = []
    for name, entry in named_entries(raw, "nodes").items():
        table = parse_table(
            entry, f"nodes.{name}", ["resources", "labels", "queues", "flavor", "joins_at", "lost_at"]
        )
        times = {
            key: parse_moment_ms(value, f"nodes.{name}.{key}")
            for key in ("joins_at", "lost_at")
            if (value := table.pop(key, None)) is not None
        }
        joins_at, lost_at = times.get("joins_at"), times.get("lost_at")
        if joins_at is not None and lost_at is not None and lost_at < joins_at:
            raise InputError(f"nodes.{name} is lost before it joins; put lost_at after joins_at")
        nodes.append(SimulatedNode(name, parse_node(table, name), joins_at, lost_at))
    return nodes


def parse_node_groups(groups: list[str]) -> list[SimulatedNode]:
    """Nodes from texts such as `4:gpu=8,cpu=64`, named n1 onward."""
    nodes: list[SimulatedNode] = []
    for group in groups:
        match = re.fullmatch(r"\s*(?:(\d+)\s*:)?(.*)", group, re.DOTALL)
        assert match is not None
        pairs = [part.strip().partition("=") for part in match[2].split(",")]
        resources = {name.strip(): quantity for name, equals, quantity in pairs if equals}
        miscounted = any(re.match(r"\d+\s*[x*\s]", name) for name in resources)  # as in `4x cpu=8`
        if miscounted or len(resources) != len(pairs):
            raise InputError(
                f"--nodes is {quoted(group)}; name each resource once, as in cpu=64 or 4:gpu=8,cpu=64"
            )
        count = parse_integer(match[1] or 1, "the number of --nodes", 1, MOST_NODES - len(nodes))
        spec = parse_node({"resources": resources}, f"n{len(nodes) + 1}")
        nodes += [SimulatedNode(f"n{len(nodes) + 1 + copy}", spec) for copy in range(count)]
    return nodes


def _listed(raw: object, what: str) -> list[object]:
    if raw is not None and not isinstance(raw, list):
        raise InputError(f"{what} must be a list, not {quoted(raw)}")
    return raw or []


def _parse_changes(raw: object, config: dict[str, object]) -> list[Change]:
    tables = [parse_table(entry, "a change", ["at", *_SETTINGS]) for entry in _listed(raw, "changes")]
    if any(table.get("at") is None for table in tables):
        raise InputError('a change has no `at`; say when it happens, as in at = "2h"')
    changes = []
    for at, table in sorted(
        ((parse_moment_ms(t.get("at"), "a change's `at`"), t) for t in tables), key=lambda c: c[0]
    ):
        changes.append(Change(at, {part: table.get(part) for part in _SETTINGS}))
        parse_config(config := changes[-1].applied_to(config))
    return changes


def _parse_updates(raw: object, jobs: list[SimulatedJob]) -> list[tuple[int, Command]]:
    entries, commands = _listed(raw, "updates"), list[tuple[int, Command]]()
    known = {job.id for job in jobs} if entries else set()
    for index, entry in enumerate(entries):
        what = f"updates[{index}]"
        table: dict[str, Any] = parse_table(entry, what, _UPDATE_FIELDS)
        if (at := table.pop("at", None)) is None:
            raise InputError(f'{what} has no `at`; say when it happens, as in at = "2h"')
        if (job := str(table.pop("job", ""))) not in known:
            raise InputError(f"{what}.job must be the id of one of the jobs, not {quoted(job)}")
        try:
            table |= {flag: parse_flag(table.get(flag) or False, flag) for flag in ("pause", "resume")}
            update = Update(id=what, job=job, **asdict(parse_change(**table)))
            commands.append((parse_moment_ms(at, "at"), update))
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
    return commands


def _parse_drains(raw: object) -> list[tuple[int, Command]]:
    commands = list[tuple[int, Command]]()
    for index, entry in enumerate(_listed(raw, "drains")):
        what = f"drains[{index}]"
        table = {
            key: value for key, value in parse_table(entry, what, _DRAIN_FIELDS).items() if value is not None
        }
        evict, undo, keep = (
            parse_flag(table.get(flag, False), f"{what}.{flag}") for flag in ("evict", "undo", "keep")
        )
        times = {
            key: parse_duration_ms(table[key], f"{what}.{key}") for key in ("at", "closes_at") if key in table
        }
        drain = Drain(
            id=what,
            node=check_name(str(table.get("node", "")), f"{what}.node"),
            draining=not undo,
            evict=evict,
            keep=keep,
            gpus=parse_gpus(table.get("gpu"), f"{what}.gpu"),
            closes_at=times.get("closes_at"),
            reason=check_name(table["reason"], f"{what}.reason") if "reason" in table else None,
        )
        commands.append((times.get("at", 0), drain))
    return commands


def parse_scenario(raw: object) -> Scenario:
    top = parse_table(raw, "the scenario", [*CONFIG_PARTS, "jobs", "changes", "updates", "drains", "until"])
    config = {part: top.get(part) for part in _SETTINGS}
    parse_config(config | {"tasks": top.get("tasks")})  # which are checked, and never run
    jobs: list[SimulatedJob] = []
    for index, entry in enumerate(_listed(top.get("jobs"), "jobs")):
        jobs += parse_jobs(entry, f"jobs[{index}]", len(jobs))
    until = top.get("until")
    return Scenario(
        config=config,
        nodes=parse_nodes(top.get("nodes")),
        jobs=jobs,
        changes=_parse_changes(top.get("changes"), config),
        commands=_parse_updates(top.get("updates"), jobs) + _parse_drains(top.get("drains")),
        until=None if until is None else parse_duration_ms(until, "until"),
    )
