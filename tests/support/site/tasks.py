import asyncio
import os
import sqlite3
import time
from pathlib import Path

import django
from asgiref.sync import sync_to_async
from django.db import connection
from django.db.backends.signals import connection_created

import admitq
from admitq.django import with_options
from admitq.django.framework import signals

if django.VERSION >= (6,):
    from django.tasks import task
else:
    from django_tasks import task

opened = []
connection_created.connect(lambda connection, **_: opened.append(connection.connection), weak=False)


@task
def echo(*args, **kwargs):
    return args, kwargs


@task
async def echo_later(*args, **kwargs):
    await asyncio.sleep(0)
    return args, kwargs


@with_options(resources={"cpu": 2}, tags={"kind": "letter"})
@task(queue_name="mail", priority=7)
def hold(gate):
    while not os.path.exists(gate):
        time.sleep(0.01)


@task(takes_context=True)
def succeed_at(context, attempt, notes=None):
    if context.attempt < attempt:
        raise LookupError(f"attempt {context.attempt}")
    return context.task_result.id


@task(takes_context=True)
async def succeed_later_at(context, attempt, notes=None):
    return succeed_at.func(context, attempt)


@task(takes_context=True)
def give_way(context):
    if context.attempt == 1:
        raise admitq.Requeue


@task
def misbehave(how):
    if how == "crash":
        os._exit(3)
    return object()


@task
async def oversleep():
    await asyncio.sleep(600)


def tell(signal, task_result, **_):
    if notes := task_result.kwargs.get("notes"):
        connection.ensure_connection()  # which Django forbids in a loop
        with Path(notes).open("a") as file:
            print(task_result.status, task_result.attempts, file=file)


signals.task_started.connect(tell)
signals.task_finished.connect(tell)


def is_open(raw):
    try:
        return bool(raw.execute("SELECT 1"))
    except sqlite3.ProgrammingError:
        return False


def query():
    """A plain job. Its process, and how many connections that has open, the agent's included."""
    from support.site.preloaded import agents_connection

    connection.ensure_connection()
    return os.getpid(), sum(map(is_open, [*opened, agents_connection]))


async def query_later():
    await asyncio.sleep(0.05)  # the last job's thread closes its connection by itself
    return await sync_to_async(query)()


def query_in_a_fork():
    connection.ensure_connection()
    own = connection.connection
    if (child := os.fork()) == 0:
        connection.ensure_connection()
        os._exit(connection.connection is own)
    return os.waitpid(child, 0)[1], connection.connection is own and is_open(own)
