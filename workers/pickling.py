"""An `Executor`'s calls, results and exceptions as bytes. Importing this imports cloudpickle.

A class or function that went to the node by value comes back as its number among those that were sent.
cloudpickle would send a copy, and overwrite the methods of the caller's class with it.
"""

import io
import marshal
import pickle
from collections.abc import Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from admitq.workers.caller import PYTHON

Pickled = tuple[str | None, bytes]  # the Python that its bytecode needs, if it has any, and the pickle

_PLAIN_REDUCERS = (BaseException.__reduce__, OSError.__reduce__)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, received: Sequence[object] = ()) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._numbers = {id(thing): number for number, thing in enumerate(received)}
        self._python: str | None = None
        self.sent: list[object] = []

    def reducer_override(self, thing: Any) -> Any:
        if (number := self._numbers.get(id(thing))) is not None:
            return _sent, (number,)
        kind = type(thing)
        if kind is CodeType:
            self._python = PYTHON
            return marshal.loads, (marshal.dumps(thing),)  # cloudpickle drops the file's name
        if issubclass(kind, BaseException) and self._reduces_plainly(kind):
            _, given, *state = thing.__reduce__()
            return _exception, (kind, given, thing.args), *state
        reduced = super().reducer_override(thing)
        if reduced is not NotImplemented and issubclass(kind, type | FunctionType):
            self.sent.append(thing)
        return reduced

    def pickled(self) -> Pickled:
        return self._python, self._file.getvalue()

    def _reduces_plainly(self, kind: Any) -> bool:
        return (
            kind.__reduce__ in _PLAIN_REDUCERS
            and kind.__reduce_ex__ is object.__reduce_ex__
            and kind not in self.dispatch_table
        )


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: Pickled, sent: Sequence[object] = ()) -> None:
        python, data = pickled
        if python not in (None, PYTHON):  # another version's bytecode may crash the interpreter
            raise pickle.UnpicklingError(
                f"it holds code compiled by {python}, and this is {PYTHON}; "
                "use one version on both sides, or define the code in a module that both can import"
            )
        super().__init__(io.BytesIO(data))
        self._sent = sent

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _sent.__name__):
            return self._sent.__getitem__
        return super().find_class(module, name)


# Pickles name these two, so they can never move.
def _sent(number: int) -> object:
    raise pickle.UnpicklingError("only the executor that sent the call can read this")


def _exception(kind: Any, given: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    """pickle calls the class with `args`, which goes wrong if its `__init__` takes something else."""
    with suppress(Exception):
        if (error := kind(*given)).args == args:
            return error
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error = builtin.__new__(kind, *given)
    builtin.__init__(error, *given)
    error.args = args
    return error


def dump_call(call: object) -> tuple[Pickled, list[object]]:
    """Also returns what `load_reply` needs."""
    pickler = _Pickler()
    pickler.dump((call, _Last(pickler.sent)))
    return pickler.pickled(), pickler.sent


class _Last:
    """A list as it is once all before it has been pickled."""

    def __init__(self, things: list[object]) -> None:
        self._things = things

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (tuple(self._things),)


def load_call(pickled: Pickled) -> tuple[Any, list[object]]:
    """Also returns what `dump_reply` needs."""
    call, received = _Unpickler(pickled).load()
    return call, received


def dump_reply(value: object, received: Sequence[object]) -> Pickled:
    pickler = _Pickler(received)
    pickler.dump(value)
    return pickler.pickled()


def load_reply(pickled: Pickled, sent: Sequence[object]) -> Any:
    return _Unpickler(pickled, sent).load()
