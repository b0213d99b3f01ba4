"""A serializer whose import wraps a method, so its worker leaves all but plain successes to RQ's code."""

import rq
from rq.serializers import DefaultSerializer as Serializer

__all__ = ["Serializer"]

_handle_exception = rq.Worker.handle_exception
rq.Worker.handle_exception = lambda *args: _handle_exception(*args)
