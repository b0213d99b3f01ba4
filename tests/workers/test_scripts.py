"""The Lua scripts take the names of admitq's keys from keys.py."""

import re
from pathlib import Path

import pytest

from admitq import workers
from admitq.events.store import keys
from admitq.events.store.link import Script

FILES = sorted(Path(workers.__file__).parent.rglob("*.lua"))
STORE_FILES = sorted(Path(keys.__file__).parent.rglob("*.lua"))


def test_no_script_spells_out_a_key():
    assert "report.lua" in {path.name for path in FILES}
    spelt = {path.name: re.findall(r"""['"\[]admitq:\w*""", path.read_text()) for path in FILES}
    assert not {name: found for name, found in spelt.items() if found}, "add it to keys.IN_LUA"


def test_a_script_is_given_only_the_keys_that_it_names():
    source = Script("admitq.workers.node", "write").source
    assert re.findall(r"admitq:\w*", source) == [keys.NOTHING]


@pytest.mark.parametrize("name", keys.IN_LUA)
def test_each_key_of_the_prelude_is_used(name):
    assert any(re.search(rf"\b{name}\b", path.read_text()) for path in FILES + STORE_FILES)
