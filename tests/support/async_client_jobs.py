"""Jobs for the tests of `AsyncClient`."""

from rq import get_current_job


def echo(*args, **kwargs):
    return args, kwargs


def succeed_last():
    if get_current_job().retries_left:
        raise ValueError("not yet")
    return "at last"


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)
