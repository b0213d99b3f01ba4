"""For --preload: the hooks, and a wrapper on RQ's worker as a tracing library puts there."""

import os
from contextlib import contextmanager

import rq

import admitq
from support.coroutine_jobs import around, note

FOLDER = os.environ["NOTES"]
perform_job = rq.Worker.perform_job


def traced(worker, job, *args):
    around.set(f"span of {job.id}")
    return perform_job(worker, job, *args)


rq.Worker.perform_job = traced


@admitq.on_process_start
def start():
    note(FOLDER, "processes", os.getpid())


@admitq.around_job
@contextmanager
def wrap(job):
    around.set((around.get(), job.id))
    try:
        yield
    except Exception as error:
        note(FOLDER, "seen", type(error).__name__)
        raise
