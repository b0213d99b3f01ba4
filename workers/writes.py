"""Small writes that must also go through on a full Redis."""

from collections.abc import Sequence
from typing import Any

from admitq.events.store.link import Link, Script, Word, Words

WRITE = Script(__package__, "write")


def counted(commands: Sequence[Words]) -> list[Word]:
    return [word for words in commands for word in (len(words), *words)]


def write(link: Link, *commands: Words) -> Any:
    return link.run(WRITE, (), counted(commands))
