import asyncio
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from importlib import import_module

import django
import pytest
import rq
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings
from rq.timeouts import JobTimeoutException

import admitq
from support.pool import result_of, wait_for
from support.site import settings as site

if not settings.configured:
    settings.configure(**{name: value for name, value in vars(site).items() if name.isupper()})
    django.setup()

tasks, framework = import_module("support.site.tasks"), import_module("admitq.django.framework")
with_options = admitq.django.with_options


@pytest.fixture(scope="module")
def pool(module_pool):
    env = {"DJANGO_SETTINGS_MODULE": site.__name__, "SITE_DATABASE": str(module_pool.folder / "site.db")}
    module_pool.scheduler(wait=False)
    flags = ("--django", "--preload", "support.site.preloaded", "--processes", "1")
    module_pool.worker("n1", "cpu=2", *flags, env=env)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADMITQ_URL", module_pool.url)
        yield module_pool


def reaching(result, *statuses):
    wait_for(lambda: result.refresh() or result.status in statuses, f"the task to be {statuses}")
    return result


def ended(result):
    return reaching(result, "SUCCESSFUL", "FAILED")


@pytest.mark.parametrize("task", [tasks.echo, tasks.echo_later], ids=["sync", "async"])
def test_a_task_gets_and_returns_json(pool, task):
    result = task.enqueue((1, 2), job_id=b"text")
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    assert ended(result).return_value == [[[1, 2]], {"job_id": "text"}]
    assert (result.worker_ids, result.errors) == (["n1"], [])
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert task.get_result(result.id) == result
    with pytest.raises(TypeError):
        task.enqueue(object())


def test_the_async_methods_work_too(pool):
    result = ended(asyncio.run(tasks.echo.aenqueue(1)))
    assert asyncio.run(tasks.echo.aget_result(result.id)).return_value == [[1], {}]


def test_the_pool_sees_the_tasks_name_queue_priority_and_options(pool, gate):
    result = with_options(tasks.hold, session="s").using(priority=-3).enqueue(str(gate))
    reaching(result, "RUNNING")
    job = pool.client.job(result.id)
    assert (job.name, job.queue, job.priority) == ("support.site.tasks.hold", "mail", -3)
    assert (job.resources, job.tags, job.session) == ({"cpu": 2}, {"kind": "letter"}, "s")
    assert tasks.hold.get_result(result.id).task.priority == -3


def test_a_task_never_starts_before_run_after(pool):
    due = datetime.now(UTC) + timedelta(seconds=0.4)
    result = ended(tasks.echo.using(run_after=due).enqueue())
    assert result.started_at >= due == tasks.echo.get_result(result.id).task.run_after


@pytest.mark.parametrize("task", [tasks.succeed_at, tasks.succeed_later_at], ids=["sync", "async"])
@pytest.mark.parametrize(("attempt", "status"), [(2, "SUCCESSFUL"), (3, "FAILED")])
def test_each_attempt_has_its_error_and_its_signals(pool, tmp_path, task, attempt, status):
    notes = tmp_path / "notes"
    result = ended(with_options(task, retry=rq.Retry(1)).enqueue(attempt, notes=str(notes)))
    assert (result.status, result.worker_ids) == (status, ["n1", "n1"])
    assert [error.exception_class for error in result.errors] == [LookupError] * (attempt - 1)
    assert "attempt 1" in result.errors[0].traceback
    assert notes.read_text().splitlines() == ["RUNNING 1", "FAILED 1", "RUNNING 2", f"{status} 2"]


def test_giving_way_is_an_attempt_and_no_error(pool):
    result = ended(tasks.give_way.enqueue())
    assert (result.status, result.attempts, result.errors) == ("SUCCESSFUL", 2, [])


@pytest.mark.parametrize(
    ("task", "options", "args", "kind", "attempts"),
    [
        (tasks.misbehave, {}, ["return no JSON"], TypeError, 1),
        (tasks.misbehave, {}, ["crash"], admitq.JobFailedError, 1),
        (tasks.oversleep, {"job_timeout": 1}, [], JobTimeoutException, 1),
        (tasks.echo, {"limits": ["unknown"]}, [], admitq.RejectedError, 0),
        (tasks.echo, {"labels": {"a": "b"}, "max_wait": 0.1}, [], admitq.WaitTimeoutError, 0),
    ],
)
def test_any_failure_has_one_error_of_its_kind(pool, task, options, args, kind, attempts):
    result = ended(with_options(task, **options).enqueue(*args))
    assert (result.status, result.attempts) == ("FAILED", attempts)
    assert [error.exception_class for error in result.errors] == [kind]
    assert result.finished_at >= result.enqueued_at


def test_a_cancelled_task_has_failed(pool, gate):
    running = reaching(tasks.hold.enqueue(str(gate)), "RUNNING")
    for result in (tasks.echo.enqueue(), running):
        wait_for(lambda result=result: pool.client.job(result.id))
        pool.client.cancel(result.id)
        assert [error.traceback for error in ended(result).errors] == ["it was cancelled"]


def test_an_id_of_no_task_does_not_exist(pool):
    for result_id in ("unknown", "a:b c", "", pool.queue().enqueue(abs, 1).id):
        with pytest.raises(framework.TaskResultDoesNotExist):
            tasks.echo.get_result(result_id)


def test_no_connection_outlasts_its_job_or_crosses_a_fork(pool):
    names = ("query", "query_later", "query_later")
    found = [result_of(pool.queue().enqueue(f"{tasks.__name__}.{name}")).return_value for name in names]
    assert found == [(found[0][0], 1)] * 3
    assert result_of(pool.queue().enqueue(tasks.query_in_a_fork)).return_value == (0, True)


def test_the_backends_options_beat_the_environment(pool, monkeypatch):
    monkeypatch.setenv("ADMITQ_URL", f"unix://{pool.folder}/nothing")
    options = {"URL": pool.url, "DEFAULTS": {"tags": {"site": "a"}}}
    with override_settings(TASKS={"default": site.TASKS["default"] | {"OPTIONS": options}}):
        result = ended(tasks.echo.enqueue())
    assert wait_for(lambda: pool.client.find(result.id)).tags == {"site": "a"}


def test_another_backend_ignores_the_options():
    immediate = f"{framework.Task.__module__.removesuffix('.base')}.backends.immediate.ImmediateBackend"
    with override_settings(TASKS={"default": {"BACKEND": immediate}}):
        assert with_options(tasks.echo, limits=["any"]).enqueue(1).return_value == [[1], {}]


def test_mistakes_are_named(pool):
    for option, words in (("limit", "limits"), ("priority", "using"), ("members", "members")):
        with pytest.raises(admitq.InputError, match=words):
            with_options(tasks.echo, **{option: 0})
    with pytest.raises(admitq.InputError, match="above @task"):
        with_options(limits=["a"])(print)
    with pytest.raises(ImproperlyConfigured, match="ULR"):
        admitq.django.Backend("default", {"OPTIONS": {"ULR": ""}})
    assert "DJANGO_SETTINGS_MODULE" in pool.cli("worker", "--django", check=False).stderr


def test_importing_admitq_loads_no_extra():
    # redis-py imports OpenTelemetry by itself, where that is installed.
    code = "import sys, redis; was = {*sys.modules}; from admitq import *; from admitq.cli import app; "
    code += "app.build_app(); print(*{*sys.modules} - was)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    extras = ("django", "asgiref", "opentelemetry", "admitq.django", "admitq.otel")
    assert [name for name in loaded.split() if name.startswith(extras)] == []
