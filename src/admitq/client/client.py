"""The client. Each method is one command of the command line, and hands its work to a module beside this."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self, Unpack, overload

import msgspec

from admitq.client import actions, following, operations, programs, trail
from admitq.client.admission import Admissions
from admitq.client.arranging import Arrangement, Awaited, arrange
from admitq.client.array_output import ArrayOutput
from admitq.client.arrays import read_array
from admitq.client.bulk import Progress, Report, change_all
from admitq.client.bundles import in_one_copy
from admitq.client.demand import read_demand
from admitq.client.draining import Deadline, Gpus, check_leader, drain_command
from admitq.client.estimates import add_start, with_starts
from admitq.client.ids import given_ids, resolve_id
from admitq.client.jobs import JobInfo
from admitq.client.launching import RUN_DEFAULTS, Variables, launch_here, launched
from admitq.client.limits import by_backlog, scan_limits
from admitq.client.moments import When
from admitq.client.preview import Preview, preview
from admitq.client.selection import FailureGroup, failure_groups, find_jobs, select
from admitq.client.selector import IN_POOL, Selectors, parse_selector
from admitq.client.status import NodeStatus, Status, read_status
from admitq.client.submission import Submission, new_job_id, store, stored_argv
from admitq.client.tasks import TaskInfo, read_tasks, task_names, trigger
from admitq.client.usage import Grouping, Usage, usage
from admitq.client.verification import Verification, verify
from admitq.client.waiting import wait_for
from admitq.events import commands as c
from admitq.events.answers import Demand, Explanation
from admitq.events.config_parser import parse_config
from admitq.events.documents import checked_document
from admitq.events.errors import AdmitqError, RejectedError
from admitq.events.names import check_queue_name
from admitq.events.options import JobOptions, parse_options
from admitq.events.store import inbox, lease
from admitq.events.store.archive import archive_folder
from admitq.events.store.connection import connect
from admitq.events.store.export import open_source
from admitq.events.store.history import History, PoolHistory
from admitq.events.store.link import Link
from admitq.events.views import LimitRow
from admitq.workers.grant import Grant
from admitq.workers.naming import program_name

PathName = str | os.PathLike[str]
Ids = str | Iterable[str]

_FIRST_FOLLOWED = 16  # of an array's jobs, which may start before `follow` has seen them


class Many(Selectors, total=False):
    dry_run: bool  # only count
    progress: Progress | None  # called after each batch


class Client:
    """A connection to one pool. It is safe to share between threads.

    A method that changes the pool returns True once the change is in the log. It returns False if no
    scheduler is running: the request then waits, and the next scheduler carries it out.

    `cancel`, `evict`, `retry` and `update` do that for one id. For a list of ids, or for selectors, they
    return a `Report`. A unique prefix stands for an id, and an array's id for its jobs.
    """

    def __init__(
        self, url: str | None = None, *, actor: str | None = None, archive: PathName | None = None
    ) -> None:
        """`url` defaults to `ADMITQ_URL`, then to RQ's default. The log records `actor` with each change.

        `archive` is the schedulers' `--archive` folder, by default `ADMITQ_ARCHIVE`, for events that
        Redis no longer holds.
        """
        self._archive = archive_folder(archive)
        self._link = Link(connect(url))
        self._actor = inbox.checked_actor(actor)
        self._admissions = Admissions(self._link, self._actor)

    def close(self) -> None:
        """Give back every grant, and disconnect."""
        self._admissions.close()
        self._link.close()
        self._link.redis.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def admit(
        self, queue: str, *, on_stop: Callable[[], object] | None = None, **options: Unpack[JobOptions]
    ) -> AbstractContextManager[Grant]:
        """Block until the pool grants room on an agentless node, and keep it for a `with` block.

        The options are those of `Queue.options`. When the pool wants the room back, `grant.stopping`
        turns true and `on_stop` is called once, from another thread; it must not block.
        """
        return self._admissions.admit(queue, options, on_stop)

    def status(self) -> Status:
        return read_status(self._link)

    def nodes(self) -> dict[str, NodeStatus]:
        return self.status().nodes

    def demand(self) -> Demand:
        """What more workers would start, and which nodes are idle. Raises if no scheduler is running."""
        return read_demand(self._link)

    def limits(self) -> dict[str, LimitRow]:
        """The keys of named limits that are in use, the longest backlog first."""
        return dict(sorted(scan_limits(self._link), key=by_backlog))

    def tasks(self) -> dict[str, TaskInfo]:
        """The config's tasks by name, with each one's next time and last outcome."""
        return read_tasks(self._link, task_names(self._link))

    def trigger(self, task: str) -> str:
        """Run a task now, and return the job's id. Raises if the pool rejects it."""
        return trigger(self._link, task, self._actor)

    def jobs(self, *, limit: int | None = None, **selectors: Unpack[Selectors]) -> list[JobInfo]:
        """The jobs that match all selectors. With no `state`, those that run or wait.

        Running jobs come by start, waiting ones by priority and arrival, and ended ones newest first.
        """
        return list(with_starts(self._link, select(self._link, parse_selector(**selectors), limit)))

    def job(self, job: str) -> JobInfo | None:
        """None unless it is waiting or running. It takes only a whole id."""
        found = find_jobs(self._link, [job]).get(job)
        add_start(self._link, found)
        return found if found and found.state in IN_POOL else None

    def find(self, job: str) -> JobInfo | None:
        """A job in any state. None if the pool has no record of it."""
        whole = resolve_id(self._link, job)
        add_start(self._link, found := find_jobs(self._link, [whole]).get(whole))
        return found

    def failures(self, jobs: Ids | None = None, **selectors: Unpack[Selectors]) -> list[FailureGroup]:
        """The failed jobs by name and cause, the largest group first."""
        selector = parse_selector(**selectors)
        return failure_groups(self._link, selector, given_ids(self._link, jobs, selector))

    def why(self, job: str) -> Explanation:
        found = operations.why(self._link, resolve_id(self._link, job, self._archive), self._archive)
        add_start(self._link, found)
        return found

    def log(
        self,
        *,
        job: str | None = None,
        queue: str | None = None,
        node: str | None = None,
        type: str | Iterable[str] | None = None,
        actor: str | None = None,
        since: When | None = None,
        until: When | None = None,
        last: int | None = None,
        follow: bool = False,
        source: PathName | None = None,
    ) -> Iterator[dict[str, Any]]:
        """The events that match, oldest first, each as in `admitq log --json`.

        `since` and `until` are included. Each is a seq, a datetime, Unix milliseconds, or text such as
        "2h". `last` keeps only the newest matches, and reads no further back than it must. `source` is
        an exported file or an archive to read in place of Redis.
        """
        if job is not None and source is None:
            job = resolve_id(self._link, job, self._archive)
        wanted = trail.Filter(job, queue, node, type, actor)
        entries = trail.select(self._history(source), wanted, since, until, last, follow)
        return (msgspec.json.decode(data) for _, data in entries)

    def replay(self, until: When | None = None, *, source: PathName | None = None) -> Status:
        """The pool as it was after an event or at a time."""
        return trail.replay(self._history(source), until)

    def verify(
        self, *, quick: bool = False, repair: bool = False, source: PathName | None = None
    ) -> Verification:
        """Replay, recount, and compare with the views. `quick` starts from the newest snapshot."""
        return verify(self._history(source), quick=quick, repair=repair)

    def usage(
        self,
        *,
        by: Grouping = "queue",
        since: When | None = None,
        until: When | None = None,
        source: PathName | None = None,
    ) -> Usage:
        """Resource-hours, waits and evictions in a period, by "queue", "user", "name" or "tag:KEY"."""
        return usage(self._history(source), by, since, until)

    def apply(self, config: Mapping[str, object] | str | os.PathLike[str]) -> bool:
        """Put a config in force: a file's path, or its content as a dict."""
        return self._change(c.Apply(id=inbox.new_id(), config=_document(config)))

    def dry_run(self, config: Mapping[str, object] | PathName) -> Preview:
        """What `apply` would admit and evict right now. Nothing changes."""
        document, history = _document(config), self._history()
        return preview(history.state_at(history.last), history.now(), document)

    @overload
    def cancel(self, job: str) -> bool: ...
    @overload
    def cancel(self, job: Ids | None = None, **many: Unpack[Many]) -> Report | bool: ...
    def cancel(self, job: Ids | None = None, **many: Unpack[Many]) -> Report | bool:
        """Remove waiting, scheduled and deferred jobs, and stop running ones for good."""
        if isinstance(job, str) and not many:  # an unknown id is an InputError here
            job = resolve_id(self._link, job)
            if not read_array(self._link, job):
                return operations.cancel(self._link, job, self._actor)
        return self._act(actions.CANCEL, job, **many)

    @overload
    def evict(self, job: str) -> bool: ...
    @overload
    def evict(self, job: Ids | None = None, **many: Unpack[Many]) -> Report | bool: ...
    def evict(self, job: Ids | None = None, **many: Unpack[Many]) -> Report | bool:
        """Ask running jobs to stop. They go back to their queues."""
        return self._act(actions.EVICT, job, **many)

    def retry(self, job: Ids | None = None, **many: Unpack[Many]) -> Report | bool:
        """Run failed or cancelled jobs again, with the same ids and options. Selectors default to failed."""
        return self._act(actions.RETRY, job, **many)

    def update(
        self,
        job: Ids | None = None,
        *,
        priority: int | None = None,
        to_queue: str | None = None,
        pause: bool = False,
        resume: bool = False,
        time_limit: float | str | None = None,
        **many: Unpack[Many],
    ) -> Report | bool:
        """Change waiting jobs, or the time limit of running ones."""
        action = actions.update(
            priority=priority, to_queue=to_queue, pause=pause, resume=resume, time_limit=time_limit
        )
        return self._act(action, job, **many)

    def pause(self, queue: str) -> bool:
        """Start no more jobs from a queue or its children. Running ones go on."""
        return self._change(c.Pause(id=inbox.new_id(), queue=check_queue_name(queue)))

    def resume(self, queue: str) -> bool:
        return self._change(c.Pause(id=inbox.new_id(), queue=check_queue_name(queue), paused=False))

    def drain(
        self,
        node: str,
        *,
        evict: bool = False,
        undo: bool = False,
        keep: bool = False,
        gpu: Gpus | None = None,
        at: Deadline | None = None,
        reason: str | None = None,
    ) -> bool:
        """Place no more jobs on a node. With `evict`, also move those that it runs.

        It ends when the node joins again, unless it has `keep`, is only for a `gpu`, or is due `at` a time.
        """
        now = self._link.now_ms
        command = drain_command(node, now, evict=evict, undo=undo, keep=keep, gpu=gpu, at=at, reason=reason)
        check_leader(self._link, command)
        return self._change(command)

    def submit(
        self,
        command: Sequence[str],
        *,
        queue: str = "default",
        time_limit: float | str | None = None,
        **options: Unpack[JobOptions],
    ) -> str:
        """Run a program as a job, with no shell, and return its id. Raises if the pool rejects it."""
        job, parsed = new_job_id(), parse_options(options)
        common = Submission(
            argv=command, queue=queue, options=parsed, time_limit=time_limit, actor=self._actor
        )
        store(self._link, common, [(job, None)], Arrangement(job))
        return job

    def run(
        self,
        command: Sequence[str],
        *,
        queue: str = "default",
        time_limit: float | str | None = None,
        gpus: float | str | None = None,
        cpus: float | str | None = None,
        memory: str | None = None,
        env: Variables | None = None,
        output: PathName | None = None,
        snapshot: bool = False,
        retries: int = 0,
        array: str | Iterable[int] | None = None,
        after: Awaited = None,
        after_any: Awaited = None,
        followed: bool = False,
        _on_terminal: bool = False,
        **options: Unpack[JobOptions],
    ) -> str:
        """As `submit`, but the program runs in this folder, and finds programs as this process does.

        It is `resumable` and `torchrun` unless told otherwise. `env` holds NAME or NAME=VALUE, or is a dict.
        With `snapshot` it runs in a copy of the folder as it is now.
        With `array`, as "0-99%8" or a range, it runs once for each index, and the id is the array's.
        It starts once the jobs or arrays in `after` have succeeded, and those in `after_any` have ended.
        Pass `followed` if `follow` is called next, and no output is dropped before that.
        """
        parsed = launched(parse_options(options, RUN_DEFAULTS), gpus, cpus, memory)
        common = Submission(
            argv=command,
            queue=queue,
            options=parsed,
            time_limit=time_limit,
            actor=self._actor,
            retries=retries,
        )
        launch = launch_here(env, output, parsed.name or program_name(stored_argv(command)) or "")
        arrangement = arrange(self._link, array, after, after_any, self._archive)
        jobs = [
            (job, msgspec.structs.replace(launch, terminal=_on_terminal, index=index))
            for job, index in arrangement.jobs()
        ]
        for job, _ in jobs[:_FIRST_FOLLOWED] if followed else ():
            following.expect_reader(self._link, job)
        try:
            with in_one_copy(self._link, jobs) if snapshot else nullcontext(jobs) as ready:
                store(self._link, common, ready, arrangement)
        except (KeyboardInterrupt, AdmitqError) as error:  # the caller never learns the id
            with suppress(AdmitqError):
                if arrangement.indexes or isinstance(error, KeyboardInterrupt):
                    self.cancel([arrangement.id])
            raise
        return arrangement.id

    def follow(self, job: str) -> Iterator[bytes | str]:
        """Until the job's end: its program's output as bytes, and as text what happens to the job.

        A program started by `run` is held up while the caller is far behind, so nothing is dropped.
        """
        if read_array(self._link, job := resolve_id(self._link, job)):
            return ArrayOutput(self._link, job).follow()
        return following.follow(self._link, job)

    def output(self, job: str, *, follow: bool = False) -> Iterator[bytes]:
        """What a submitted program has printed. With `follow`, until its job ends."""
        if read_array(self._link, job := resolve_id(self._link, job)):
            return ArrayOutput(self._link, job).as_bytes(follow=follow)
        return programs.output(self._link, job, follow=follow)

    def wait(self, job: Ids | None = None, **selectors: Unpack[Selectors]) -> int:
        """Block until a job ends. Returns 0 if it finished, else its program's exit code, else 1.

        With an array, a list of ids or selectors it is `admitq wait`, and returns 0 if all finished, else 1.
        """
        selector = parse_selector(**selectors)
        ids = given_ids(self._link, job, selector)
        if ids and isinstance(job, str) and not read_array(self._link, ids[0]):
            return programs.exit_code(self._link, ids[0])
        return int(any(ending != "finished" for ending in wait_for(self._link, ids, selector).values()))

    def _act(
        self,
        action: actions.Action,
        job: Ids | None,
        *,
        dry_run: bool = False,
        progress: Progress | None = None,
        **selectors: Unpack[Selectors],
    ) -> Report | bool:
        selector = parse_selector(**selectors)
        given = given_ids(self._link, job, selector)
        ids = actions.chosen(self._link, action, given, selector, dry_run=dry_run)
        if dry_run:
            return Report(matched=len(ids))
        report = change_all(ids, action.by(self._link, self._actor), progress)
        actions.excuse_ended(self._link, action, given or (), report)
        if not isinstance(job, str):
            return report
        if report.refused:
            raise RejectedError(next(iter(report.refused.values())))
        return lease.leader(self._link) is not None

    def _history(self, source: PathName | None = None) -> History:
        return PoolHistory(self._link, self._archive) if source is None else open_source(Path(source))

    def _change(self, command: c.Request) -> bool:
        command.actor = self._actor
        return operations.request(self._link, command) is not None


def _document(config: Mapping[str, object] | PathName) -> object:
    if not isinstance(config, Mapping):
        return checked_document(Path(config))
    parse_config(config)
    return config
