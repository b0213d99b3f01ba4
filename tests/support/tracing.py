"""A stand-in for a tracing library. It does not import admitq, so it can come first."""

import os

import rq


def wrap_worker(*names):
    """As a tracing library does. Each call is a line in the file that $WRAPPED names."""

    def wrap(name, method):
        def wrapper(worker, *args, **kwargs):
            with open(os.environ["WRAPPED"], "a") as calls:
                calls.write(f"{name}\n")
            return method(worker, *args, **kwargs)

        return wrapper

    for name in names:
        setattr(rq.Worker, name, wrap(name, getattr(rq.Worker, name)))
