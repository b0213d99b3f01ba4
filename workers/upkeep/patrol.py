"""Watching one key of each of many queues, at a cost that follows the keys that exist.

Redis has no key for an empty list or registry, and one EXISTS counts thousands of keys.
"""

from collections.abc import Collection, Iterator
from itertools import islice

from admitq.events.store.link import Link, Script

_CHANGED = Script(__package__, "changed")
_KEYS_PER_CALL = 2000


class Patrol:
    def __init__(self, link: Link, prefix: str) -> None:
        """A queue's key is `prefix` and its name."""
        self._link = link
        self._prefix = prefix
        self._filled: dict[str, None] = {}  # the longest unvisited first

    def round(self, queues: Collection[str], revisits: int) -> Iterator[list[str]]:
        """Step by step, the queues to visit: those whose key has appeared, and some whose key has stayed."""
        self._filled = filled = {name: None for name in self._filled if name in queues}
        before, empty = list(filled), [name for name in queues if name not in filled]
        for step, emptied in enumerate(self._changed(before, existed=True)):
            if step:
                yield []
            for name in emptied:
                del filled[name]
        turn = list(islice(filled, revisits))
        for name in turn:
            filled[name] = filled.pop(name)
        for appeared in self._changed(empty, existed=False):
            filled.update(dict.fromkeys(appeared))
            yield turn + appeared
            turn = []
        if turn:
            yield turn

    def _changed(self, names: list[str], *, existed: bool) -> Iterator[list[str]]:
        for at in range(0, len(names), _KEYS_PER_CALL):
            found = self._link.run(
                _CHANGED, (), [self._prefix, int(existed), *names[at : at + _KEYS_PER_CALL]]
            )
            yield [name.decode() for name in found]
