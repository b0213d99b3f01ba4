"""What a new config changes about the jobs in the pool: their accounts, and which of them are alike."""

from msgspec.structs import replace

from admitq.events import gate, ledger, users
from admitq.events.config import Config, Settings
from admitq.events.state import Accounts, Job, Retry, Spend, State


def _learns(settings: Settings) -> object:
    """What the queue makes of expected runtimes, or None."""
    rules = settings.delays_up_to_ms, settings.backfill or None
    return None if rules == (None, None) else rules


def _grouping(config: Config) -> object:
    """All that decides a job's accounts and its shape, as against the numbers that they are held to."""
    kinds = {
        key: (it.in_order, it.most is None, it.rate is None) for key, it in (config.limits or {}).items()
    }
    every = {"": config.queue("")} | config.queues
    rules = {
        name: (
            queue.settings.limits,
            queue.settings.share_users,
            bool(queue.max_per_user),
            _learns(queue.settings),
        )
        for name, queue in every.items()
    }
    return kinds, any(map(any, rules.values())) and rules


def follow_config(state: State, before: Config) -> None:
    """A limit counts the running jobs at once. A rate counts the starts from when a config has it."""
    if _grouping(before) == _grouping(state.config):
        gate.adjust(state)
        return
    old, state.accounts = state.accounts, Accounts()
    state.accounts.active = bool(state.config.limits)
    for job in state.jobs.values():
        shape, leaf = job.shape, job.shape.queue
        learns = shape.delay_ms is not None or shape.guess_ms or _learns(leaf.settings)
        if job.limits or job.keys or leaf.settings.limits or leaf.by_user == (shape.user is None) or learns:
            _regroup(state, job)
    for held in (hold.job for hold in state.holds.values()):
        base = ledger.shape_of(held.shape.queue, ledger.submission_of(held), state.config)
        held.take_shape(base.at(held.shape.members, held.shape.flavor))
    users.recount_users(state)
    restore_accounts(state, starts_of(old), old.retries)
    state.accounts.changed.update(old.by_key)


def _regroup(state: State, job: Job) -> None:
    keys, backlog = job.keys, job.shape.queue.backlog
    if job.run is None and (keys is None or keys.shown):
        backlog.remove(job)
    ledger.reshape(state, job, ledger.submission_of(job))
    job.keys = None
    gate.enrol(state, job, keys.place if keys else abs(job.arrival))
    if job.keys is None and job.run is None:
        backlog.add(job)
    elif job.keys is not None and keys is not None:
        job.keys.corrections, job.keys.refused = keys.corrections, keys.refused


def starts_of(accounts: Accounts) -> dict[str, list[Spend]]:
    return {key: list(it.starts) for key, it in sorted(accounts.by_key.items()) if it.starts}


def restore_accounts(state: State, starts: dict[str, list[Spend]], retries: dict[str, Retry]) -> None:
    """Count everything in, once the jobs are enrolled and the claims are there."""
    for key, spends in starts.items():
        if (account := gate.open_account(state, key)) is not None:
            for start in spends:
                gate.spend(account, replace(start))
    for job_id, retry in retries.items():
        gate.restore_retry(state, job_id, retry)
    for job in state.jobs.values():
        if job.keys is not None:
            gate.recount(state, job)
    gate.settle(state)
